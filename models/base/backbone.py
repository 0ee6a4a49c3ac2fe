"""A network without its last layer, in the forms that the engines run."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .arrays import Activations

INPUT = "pixels"  # float32 (n, channels, height, width), preprocessed
FEATURES = "features"
STAGES = "stages"  # absent from a graph that has no earlier stage


@dataclass(frozen=True)
class Backbone:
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
