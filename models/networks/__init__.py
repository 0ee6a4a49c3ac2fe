"""Torch networks. This module names the built-in ones without importing torch."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from ..errors import ModelError
from ..extras import require

if TYPE_CHECKING:
    from torch import nn

DESCRIPTION_FILE = "network.json"  # marks the folder of a trained network


def _cifar_resnet(blocks: int, *, class_count: int, channels: int) -> "nn.Module":
    from .cifar_resnet import CifarResNet

    return CifarResNet(blocks, class_count=class_count, channels=channels)


# Each builder takes `class_count` and `channels`. Bundles refer to these names.
ARCHITECTURES: dict[str, Callable[..., "nn.Module"]] = {
    f"resnet{6 * blocks + 2}": partial(_cifar_resnet, blocks) for blocks in (1, 3, 5, 7, 9, 18)
}


def build_network(architecture: str, *, class_count: int, channels: int = 3) -> "nn.Module":
    """A built-in network with untrained weights."""
    if architecture not in ARCHITECTURES:
        raise ModelError(
            f"{architecture!r} is not a built-in architecture. "
            f"Choose one of {', '.join(ARCHITECTURES)}."
        )
    require("torch", extra="torch", purpose=f"The network {architecture}")
    return ARCHITECTURES[architecture](class_count=class_count, channels=channels)
