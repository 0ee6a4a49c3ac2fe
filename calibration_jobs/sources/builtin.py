"""Built-in architectures: by name, or recognised from a checkpoint."""

from dataclasses import replace
from pathlib import Path

from ...models.base.errors import ModelError, SettingsError
from ...models.networks import RESNETS
from ...models.networks.recipe import Architecture
from .checkpoint import read_checkpoint, with_checkpoint
from .torch_source import TorchSource


def open_builtin(name: str, weights: Path | None) -> TorchSource:
    if weights is None:
        raise SettingsError(f"{name} has no pretrained weights. Pass yours with --weights FILE.")
    return with_checkpoint(_untrained(name), weights)


def open_checkpoint(path: Path) -> TorchSource:
    """The built-in ResNet whose tensors the file holds."""
    checkpoint = read_checkpoint(path)
    for name in RESNETS:
        recognised = f"{path.name} holds the tensors of the built-in {name}, which is assumed."
        try:
            return checkpoint.loaded_into(replace(_untrained(name), notes=(recognised,)))
        except ModelError:
            continue
    raise ModelError(
        f"{path.name} holds weights, but not those of a built-in ResNet. Name its network, "
        f"as in --model torchvision:resnet50 --weights {path}; timm:NAME and file.py:factory "
        "also take --weights."
    )


def _untrained(name: str) -> TorchSource:
    architecture = Architecture("builtin", name)
    return TorchSource(architecture.build(), title=name, name=name, architecture=architecture)
