"""The parts of a network, and the arrays that pass between them: pixels, activations, logits."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]
Ints = NDArray[np.integer[Any]]
Bools = NDArray[np.bool_]
Columns = TypeVar("Columns", bound=NamedTuple)

INPUT = "pixels"  # float32 (n, channels, height, width), preprocessed
FEATURES = "features"
STAGES = "stages"  # absent from a graph that has no earlier stage


class Activations(NamedTuple):
    """What the network computes for n images, short of its last layer."""

    features: Floats  # (n, d): the input of the last linear layer
    # (n, m): the mean of each channel of the earlier stages, and in a last column the final
    # stage's peak (each channel's highest value, averaged). m is 0 with no earlier stage.
    stages: Floats


@dataclass(frozen=True)
class Backbone:
    """A network without its last layer, in the forms that the engines run."""

    # Self-contained, from INPUT to FEATURES and STAGES.
    onnx: bytes = field(repr=False)
    # How the torch engine rebuilds the network, as JSON values; None if it cannot.
    torch_recipe: dict[str, Any] | None = None
    # The state dict for that network, as the content of a safetensors file.
    torch_weights: bytes | None = field(default=None, repr=False)
    # What a CPU runs first, as the content of a safetensors file: see engines/int8.py.
    int8: bytes | None = field(default=None, repr=False)


@dataclass(frozen=True)
class LastLayer:
    """f = Wφ + b, with one row for a binary model that has a single logit."""

    weight: np.ndarray  # (logits, d)
    bias: np.ndarray | None  # (logits,); None where the network has no such parameter

    @property
    def class_count(self) -> int:
        return max(len(self.weight), 2)

    def inputs(self, activations: Activations) -> np.ndarray:
        return activations.features

    def logits(self, features: np.ndarray) -> np.ndarray:
        logits = features @ self.weight.T
        return logits if self.bias is None else logits + self.bias


class Normalisation(NamedTuple):
    """From 8-bit pixels to the input. A GPU does the same sums, on a quarter of the bytes."""

    mean: tuple[float, ...]  # in the network's channel order, as is `std`
    std: tuple[float, ...]
    is_bgr: bool = False

    def apply(self, levels: NDArray[np.uint8]) -> NDArray[np.float32]:
        """From NHWC in RGB order to NCHW."""
        planes = levels.transpose(0, 3, 1, 2)[:, :: -1 if self.is_bgr else 1]
        pixels = planes.astype(np.float32, order="C")
        pixels /= 255
        pixels -= per_channel(self.mean)
        pixels /= per_channel(self.std)
        return pixels


@lru_cache(256)
def per_channel(values: tuple[float, ...]) -> NDArray[np.float32]:
    array = np.array(values, np.float32).reshape(-1, 1, 1)
    array.flags.writeable = False
    return array


def concatenate(pieces: Sequence[Columns]) -> Columns:
    """Named tuples of arrays, joined field by field."""
    return pieces[0]._make(map(np.concatenate, zip(*pieces, strict=True)))


def select(columns: Columns, rows: Bools | Ints | slice) -> Columns:
    """The same rows of each array of a named tuple."""
    return columns._make(column[rows] for column in columns)


def in_float32(part: Any) -> Any:
    """A copy of a dataclass with its arrays in the precision that is served."""
    floats = {name: each for name, each in array_fields(part).items() if each.dtype.kind == "f"}
    return replace(
        part, **{name: np.ascontiguousarray(floats[name], np.float32) for name in floats}
    )


def array_fields(part: Any) -> dict[str, np.ndarray]:
    """Those fields of a dataclass that hold an array."""
    values = {field.name: getattr(part, field.name) for field in fields(part)}
    return {name: value for name, value in values.items() if isinstance(value, np.ndarray)}
