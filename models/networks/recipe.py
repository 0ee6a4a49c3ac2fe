"""How to rebuild a network from a bundle, with no download and none of the user's code.

Reading the tensors that pass between a network's modules.
"""

import re
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any, Literal, NamedTuple, Self

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ..base.errors import BundleError, ModelError, require
from . import build_network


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

        def offer(value: Any) -> None:
            if isinstance(value, Tensor):
                read(value)

        module = network.get_submodule(self.module)
        if self.side == "input":
            return module.register_forward_pre_hook(
                lambda _, inputs: offer(inputs[0] if inputs else None)
            )
        return module.register_forward_hook(lambda _, __, output: offer(output))


def as_features(tensor: Tensor) -> Tensor:
    return tensor.flatten(1).clone()


def as_stage(maps: Tensor) -> Tensor:
    return maps.mean(dim=(2, 3))


def as_peak(maps: Tensor) -> Tensor:
    return maps.amax(dim=(2, 3)).relu().mean(dim=1, keepdim=True)


# No colon or slash: timm reads such a name as a hub repository or a folder.
PLAIN_NAME = re.compile(r"\w+(\.[\w-]+)?")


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
