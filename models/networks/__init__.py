"""Torch networks. This module names the built-in ones without importing torch."""

from typing import TYPE_CHECKING

from ..base.errors import ModelError, SettingsError, require

if TYPE_CHECKING:
    from torch import nn

DESCRIPTION_FILE = "network.json"  # marks the folder of a trained network
CHECKPOINT_FILE = "checkpoint.safetensors"  # all that a run of `train` needs to go on

_RESNET_BLOCKS = {f"resnet{6 * blocks + 2}": blocks for blocks in (1, 3, 5, 7, 9, 18)}
# The default width, and the smallest side of an image.
_PLAIN = {"mlp": (256, 1), "lenet": (32, 16), "vgg": (32, 8), "vgg-crelu": (32, 8)}
RESNETS = (*_RESNET_BLOCKS, "preact-resnet20")
# Bundles refer to these names.
ARCHITECTURES = (*RESNETS, *_PLAIN)


def build_network(
    architecture: str,
    *,
    class_count: int,
    channels: int = 3,
    size: tuple[int, int] = (32, 32),
    width: int | None = None,
) -> "nn.Module":
    """A built-in network with untrained weights."""
    if architecture not in ARCHITECTURES:
        raise ModelError(
            f"{architecture!r} is not a built-in architecture. "
            f"Choose one of {', '.join(ARCHITECTURES)}."
        )
    if width is not None and architecture not in _PLAIN:
        raise SettingsError(f"--width is for {', '.join(_PLAIN)}. Leave it out.")
    require("torch", extra="torch", purpose=f"The network {architecture}")
    from . import builtin

    if architecture in _RESNET_BLOCKS:
        blocks = _RESNET_BLOCKS[architecture]
        return builtin.CifarResNet(blocks, class_count=class_count, channels=channels)
    if architecture == "preact-resnet20":
        return builtin.PreActivationResNet(3, class_count=class_count, channels=channels)
    default_width, side = _PLAIN[architecture]
    if min(size) < side:
        raise SettingsError(f"{architecture} needs {side} pixels a side. Give --size {side}.")
    build = getattr(builtin, architecture.replace("-", "_"))
    return build(
        class_count=class_count, channels=channels, size=size, width=width or default_width
    )
