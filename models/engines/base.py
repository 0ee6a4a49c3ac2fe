"""What every engine offers."""

from abc import ABC, abstractmethod
from typing import Protocol, cast

import numpy as np

from ..base.backbone import Activations, Floats, Normalisation


class Engine(Protocol):
    name: str  # a value of --engine
    device: str  # "cpu" or "cuda:N"
    precision: str  # of the arithmetic; what goes in and comes out is always float32

    def run(self, pixels: Floats) -> Activations:
        """Run the backbone on float32 (n, c, h, w), n ≥ 1. Safe to call from several threads."""
        ...


class DeviceEngine(ABC):
    """An engine whose pixels must travel, to a GPU or another process. So it takes uint8 too."""

    @abstractmethod
    def run(self, pixels: np.ndarray, normalisation: Normalisation | None = None) -> Activations:
        """With `normalisation`, the pixels are uint8 (n, h, w, c)."""

    @abstractmethod
    def batch_sizes(self, height: int, width: int) -> list[int]:
        """The only ones that reach the device; none if it takes them as they come."""


def run_engine(engine: Engine, batch: np.ndarray, normalisation: Normalisation) -> Activations:
    """For what `Preprocessing.gather` gave."""
    if batch.dtype != np.uint8:
        return engine.run(batch)
    if isinstance(engine, DeviceEngine):
        return cast(DeviceEngine, engine).run(batch, normalisation)
    return engine.run(normalisation.apply(batch))


def warmed_sizes(engine: Engine, height: int, width: int) -> list[int]:
    return engine.batch_sizes(height, width) if isinstance(engine, DeviceEngine) else []


def quantises_dynamically(graph: bytes) -> bool:
    """Such operators take their scale from the range of the whole batch."""
    return b"DynamicQuantize" in graph  # Parsing would cost a second copy of the weights.
