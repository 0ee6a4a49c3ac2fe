"""How to rebuild a network with no download and none of the user's code.

A bundle keeps a `Recipe` for the torch engine, and the folder that `train` writes a `Description`.
"""

import json
import re
from codecs import BOM_UTF8
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ..base.errors import BundleError, ModelError, require
from ..io.files import write_file
from . import DESCRIPTION_FILE, build_network
from .weights import serialise_weights

# No colon or slash: timm reads such a name as a hub repository or a folder.
PLAIN_NAME = re.compile(r"\w+(\.[\w-]+)?")
WEIGHTS_FILE = "weights.safetensors"
GRAPH_FILE = "model.onnx"


class Architecture(NamedTuple):
    library: str  # "builtin", "timm" or "torchvision"
    name: str

    def build(self) -> nn.Module:
        """The network with untrained weights, which also decide its head and stem once loaded."""
        if self.library == "builtin":
            return build_network(self.name, class_count=10)
        if self.library == "timm" and PLAIN_NAME.fullmatch(self.name):
            timm = require("timm", extra="torch", purpose="A timm network")
            if timm.is_model(self.name):
                return timm.create_model(self.name, pretrained=False)
        if self.library == "torchvision":
            models = require("torchvision.models", extra="torch", purpose="A torchvision network")
            if self.name in models.list_models(module=models):
                return models.get_model(self.name, weights=None)
        raise ModelError(f"{self.library!r} has no architecture named {self.name!r}.")


@dataclass(frozen=True)
class HookPoint:
    """What goes into, or comes out of, one named module."""

    module: str
    side: Literal["input", "output"]

    def __post_init__(self) -> None:
        if self.side not in ("input", "output"):
            raise ValueError(f"a module has no side {self.side!r}")

    def attach(self, network: nn.Module, read: Callable[[Tensor], None]) -> RemovableHandle:
        """Call `read` with the tensor. It must copy what it keeps: layers may work in place."""

        def read_tensor(value: Any) -> None:
            if isinstance(value, Tensor):
                read(value)

        module = network.get_submodule(self.module)
        if self.side == "input":
            return module.register_forward_pre_hook(
                lambda _, inputs: read_tensor(inputs[0] if inputs else None)
            )
        return module.register_forward_hook(lambda _, __, output: read_tensor(output))


@dataclass(frozen=True)
class Recipe:
    architecture: Architecture
    features: HookPoint
    stages: tuple[HookPoint, ...]

    def to_json(self) -> dict[str, Any]:
        return {
            "library": self.architecture.library,
            "architecture": self.architecture.name,
            "features": asdict(self.features),
            "stages": [asdict(point) for point in self.stages],
        }

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> Self:
        try:
            return cls(
                Architecture(str(values["library"]), str(values["architecture"])),
                HookPoint(**values["features"]),
                tuple(HookPoint(**point) for point in values["stages"]),
            )
        except (KeyError, TypeError, ValueError) as error:
            raise BundleError(
                f"The bundle's torch recipe is damaged ({error!r}). "
                "Use --engine onnxruntime, or fit again."
            ) from error


def as_features(tensor: Tensor) -> Tensor:
    return tensor.flatten(1).clone()


def as_stage(maps: Tensor) -> Tensor:
    return maps.mean(dim=(2, 3))


def as_peak(maps: Tensor) -> Tensor:
    return maps.amax(dim=(2, 3)).relu().mean(dim=1, keepdim=True)


@dataclass(frozen=True, kw_only=True)
class Description:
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
    text = json.dumps(asdict(description), indent=2, ensure_ascii=False)
    write_file(folder / DESCRIPTION_FILE, text.encode())


def read_description(folder: Path) -> Description:
    from pydantic import TypeAdapter, ValidationError  # The torch engine runs without it.

    path = folder / DESCRIPTION_FILE
    try:
        return TypeAdapter(Description).validate_json(path.read_bytes().removeprefix(BOM_UTF8))
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}.") from error
    except ValidationError as error:
        fault = error.errors()[0]
        cause = ": ".join([*map(str, fault["loc"]), fault["msg"]])
        raise ModelError(
            f"{path} is damaged or from a newer release ({cause}). "
            "Copy the folder again, or upgrade laplace-serve."
        ) from error
