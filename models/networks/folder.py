"""The folder that holds a trained network: its weights, and a description in JSON."""

from codecs import BOM_UTF8
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError
from torch import nn

from ..base.errors import ModelError
from ..io.folders import write_file
from . import DESCRIPTION_FILE
from .recipe import Architecture
from .weights import serialise_weights

WEIGHTS_FILE = "weights.safetensors"
GRAPH_FILE = "model.onnx"


class Description(BaseModel):
    format_version: Literal[1] = 1
    # None where only the user's code or another library can build it. The graph then stands in.
    architecture: Architecture | None
    preprocessing: dict[str, Any]
    classes: tuple[str, ...]
    class_ids: tuple[str, ...] | None = None
    class_aliases: tuple[tuple[str, ...], ...] | None = None


def save_trained(
    folder: Path, network: nn.Module, description: Description, graph: bytes | None = None
) -> None:
    """Write the files that `fit --model FOLDER` reads."""
    folder.mkdir(parents=True, exist_ok=True)
    # The description goes last, so that a save that is cut short leaves no folder that loads.
    (folder / DESCRIPTION_FILE).unlink(missing_ok=True)
    write_file(folder / WEIGHTS_FILE, serialise_weights(network))
    if graph is not None:
        write_file(folder / GRAPH_FILE, graph)
    write_file(folder / DESCRIPTION_FILE, description.model_dump_json(indent=2).encode())


def read_description(folder: Path) -> Description:
    path = folder / DESCRIPTION_FILE
    try:
        return Description.model_validate_json(path.read_bytes().removeprefix(BOM_UTF8))
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}.") from error
    except ValidationError as error:
        fault = error.errors()[0]
        cause = ": ".join([*map(str, fault["loc"]), fault["msg"]])
        raise ModelError(
            f"{path} is damaged or from a newer release ({cause}). "
            "Copy the folder again, or upgrade laplace-serve."
        ) from error
