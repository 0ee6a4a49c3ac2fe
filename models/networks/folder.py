"""The folder that holds a trained built-in network: its weights, and a description in JSON."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError
from torch import nn

from ..errors import ModelError
from ..preprocessing import Preprocessing
from . import DESCRIPTION_FILE
from .weights import serialise_weights

WEIGHTS_FILE = "weights.safetensors"


class Description(BaseModel):
    format_version: Literal[1] = 1
    architecture: str
    preprocessing: dict[str, Any]
    classes: tuple[str, ...]


def save_trained(
    folder: str | Path,
    network: nn.Module,
    *,
    architecture: str,
    preprocessing: Preprocessing,
    classes: Sequence[str],
) -> None:
    """Write a folder that `fit --model` takes, for a network from `build_network`."""
    description = Description(
        architecture=architecture, preprocessing=preprocessing.model_dump(), classes=tuple(classes)
    )
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    # The description goes last, so that a save that is cut short leaves no folder that loads.
    (folder / DESCRIPTION_FILE).unlink(missing_ok=True)
    (folder / WEIGHTS_FILE).write_bytes(serialise_weights(network))
    (folder / DESCRIPTION_FILE).write_text(description.model_dump_json(indent=2), encoding="utf-8")


def read_description(folder: Path) -> Description:
    path = folder / DESCRIPTION_FILE
    try:
        return Description.model_validate_json(path.read_bytes())
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}.") from error
    except ValidationError as error:
        fault = error.errors()[0]
        cause = ": ".join([*map(str, fault["loc"]), fault["msg"]])
        raise ModelError(
            f"{path} is damaged or from a newer release ({cause}). "
            "Copy the folder again, or upgrade laplace-serve."
        ) from error
