"""Reading the tensors that pass between a network's modules."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle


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
