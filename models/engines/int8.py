"""int8 with the float network's labels: an image whose answer is close runs again in float.

`fit --int8` makes the graph and chooses the cut (calibration_jobs/fitting/int8.py).
"""

import hashlib
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
import safetensors.numpy

from ..base.backbone import Activations, Backbone, Floats
from ..base.errors import ModelError
from .base import Engine

logger = logging.getLogger("laplace_serve")

_PROBE_BLOCK = 8


@dataclass(frozen=True)
class Int8Network:
    """The content of a bundle's int8.safetensors."""

    graph: np.ndarray  # the bytes of a quantised ONNX backbone
    # The last layer, with a row for each class and any decision threshold in its bias.
    weight: Floats
    bias: Floats
    cut: Floats  # an image with a smaller margin runs again
    # So does one beyond all that set the graph's ranges, since int8 may have clipped it.
    largest_norms: Floats
    input_shape: np.ndarray
    # What the graph gave for `probe` at the fit, and the distance that rounding can explain.
    probe_features: Floats
    probe_tolerance: Floats

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        return cls(**safetensors.numpy.load(data))

    def to_bytes(self) -> bytes:
        return safetensors.numpy.save(vars(self))


class Int8Engine:
    def __init__(self, network: Int8Network, quantised: Engine, exact: Engine) -> None:
        self.name, self.device, self.precision = exact.name, exact.device, exact.precision
        self.quantised, self.exact = quantised, exact
        self._weight, self._bias, self._cut = network.weight, network.bias, network.cut
        self._largest_norms = network.largest_norms

    def run(self, pixels: Floats) -> Activations:
        activations = self.quantised.run(pixels)
        # A row at a time, so that no other image changes how a margin is rounded.
        logits = np.stack([self._weight @ row for row in activations.features]) + self._bias
        is_clear = margins(logits, activations, self._largest_norms) >= self._cut
        # A tensor from a client may hold anything, and int8 would hide an overflow.
        is_clear &= np.isfinite(np.einsum("nchw,nchw->n", pixels, pixels))
        if not is_clear.all():
            for part, exact in zip(activations, self.exact.run(pixels[~is_clear]), strict=True):
                part[~is_clear] = exact
        return activations


def with_int8(
    network: Int8Network, exact: Engine, open_graph: Callable[[Backbone], Engine]
) -> Engine:
    """Gives `exact` alone if this machine does not compute the int8 graph as the fit's did."""
    try:
        quantised = open_graph(Backbone(network.graph.tobytes()))
        found = quantised.run(probe(*network.input_shape.tolist())).features
        if np.linalg.norm(found - network.probe_features) <= network.probe_tolerance:
            return Int8Engine(network, quantised, exact)
        cause = "It gives other features here than at the fit."
    except ModelError as error:
        cause = str(error)
    logger.warning(
        "Running in float, with the same labels but more slowly, and not with the int8 graph. %s "
        "For int8, fit again on this machine.",
        cause,
    )
    return exact


def margins(logits: Floats, activations: Activations, largest_norms: Floats) -> Floats:
    """By how much each row's highest logit leads the next; -inf where int8 may have clipped."""
    second, first = np.partition(logits, -2, axis=1)[:, -2:].T
    return np.where((norms(activations) <= largest_norms).all(axis=1), first - second, -np.inf)


def norms(activations: Activations) -> Floats:
    """(n, 2): the lengths of each image's features and of its stages."""
    return np.stack([np.linalg.norm(part, axis=1) for part in activations], axis=1)


def probe(channels: int, height: int, width: int) -> Floats:
    """One input of coloured blocks, from 0 to 1. Stored bundles depend on this very rule."""
    shape = 1, channels, height // _PROBE_BLOCK + 1, width // _PROBE_BLOCK + 1
    levels = np.frombuffer(hashlib.shake_256(b"int8").digest(int(np.prod(shape))), np.uint8)
    blocks = levels.reshape(shape).repeat(_PROBE_BLOCK, 2).repeat(_PROBE_BLOCK, 3)
    return blocks[..., :height, :width].astype(np.float32) / 255
