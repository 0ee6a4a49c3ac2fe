"""What every engine offers."""

from typing import Protocol

from ..base.arrays import Activations, Floats


class Engine(Protocol):
    name: str  # "onnxruntime" or "torch"
    device: str  # "cpu" or "cuda:N"
    precision: str  # of the arithmetic; what goes in and comes out is always float32

    def run(self, pixels: Floats) -> Activations:
        """Run the backbone on float32 (n, c, h, w), n ≥ 1. Safe to call from several threads."""
        ...
