"""What every engine offers, and the engines that only choose how to call another."""

import threading
from abc import ABC, abstractmethod
from typing import Protocol, cast

import numpy as np

from ..base.backbone import Activations, Floats, Normalisation, concatenate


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


class AdaptiveEngine:
    """All cores for a call that has the machine to itself, and one each for calls that overlap.

    The first halves a lone image's latency. The second gives a sixth more throughput.
    """

    # Of all models, since they share the cores.
    _lock, _running, _has_overlapped = threading.Lock(), 0, False

    def __init__(self, one_core: Engine, all_cores: Engine) -> None:
        self.name, self.device, self.precision = one_core.name, one_core.device, one_core.precision
        self.one_core, self.all_cores = one_core, all_cores

    def run(self, pixels: Floats) -> Activations:
        shared = AdaptiveEngine
        with shared._lock:
            # Under load, a call often starts while the other threads decode. So the call before
            # it must have started alone too.
            is_alone = not (shared._running or shared._has_overlapped)
            shared._has_overlapped = shared._running > 0
            shared._running += 1
        try:
            return (self.all_cores if is_alone else self.one_core).run(pixels)
        finally:
            with shared._lock:
                shared._running -= 1


class OneByOneEngine:
    """For a graph in which the images of a batch would change each other's answers.

    `fit` ties such a graph to a batch of one, but the earliest stored bundles have no such tie.
    """

    def __init__(self, batched: Engine) -> None:
        self.name, self.device, self.precision = batched.name, batched.device, batched.precision
        self.batched = batched

    def run(self, pixels: Floats) -> Activations:
        return concatenate([self.batched.run(image[None]) for image in pixels])


def quantises_dynamically(graph: bytes) -> bool:
    """Such operators take their scale from the range of the whole batch."""
    return b"DynamicQuantize" in graph  # Parsing would cost a second copy of the weights.
