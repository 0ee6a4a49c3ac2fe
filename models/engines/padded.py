"""Feeds a GPU with batches of a few sizes, since each new size costs it a search for kernels."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

import numpy as np

from ..base.arrays import Activations, Floats
from .base import Engine

# Past 8, less than half of a batch is padding.
BATCH_SIZES = (1, 8, 16, 32, 64)
# Bounds the device's memory where images are large.
_MOST_PIXELS = 64 * 224 * 224


class Runner(Engine, Protocol):
    """An engine that only one thread will run."""

    fixed_batch: int | None  # the one size that its network takes, if so

    def host_buffer(self, shape: tuple[int, ...]) -> Floats:
        """Unfilled float32 memory that the device reads quickly. For any thread."""
        ...


class PaddedEngine:
    def __init__(self, start: Callable[[], Runner]) -> None:
        # CUDA's current device and cuDNN's plans belong to a thread, so one thread makes every
        # call, and what is warmed stays warm. Callers fill their buffers while it works.
        self._thread = ThreadPoolExecutor(1, "device")
        self._runner = runner = self._thread.submit(start).result()
        self.name, self.device, self.precision = runner.name, runner.device, runner.precision

    def batch_sizes(self, height: int, width: int) -> list[int]:
        if self._runner.fixed_batch:
            return [self._runner.fixed_batch]
        return [size for size in BATCH_SIZES if size == 1 or size * height * width <= _MOST_PIXELS]

    def run(self, pixels: Floats) -> Activations:
        sizes = self.batch_sizes(*pixels.shape[2:])
        step = sizes[-1]
        pieces = [
            self._run_piece(pixels[start : start + step], sizes)
            for start in range(0, len(pixels), step)
        ]
        # Only the last piece is padded.
        joined = (np.concatenate(parts)[: len(pixels)] for parts in zip(*pieces, strict=True))
        return Activations(*joined)

    def _run_piece(self, pixels: Floats, sizes: list[int]) -> Activations:
        size = next(size for size in sizes if size >= len(pixels))
        buffer = self._runner.host_buffer((size, *pixels.shape[1:]))
        buffer[: len(pixels)] = pixels
        buffer[len(pixels) :] = 0
        return self._thread.submit(self._runner.run, buffer).result()


def warmed_sizes(engine: Engine, height: int, width: int) -> list[int]:
    """The only batch sizes that reach the engine's device; none if it takes them as they come."""
    return engine.batch_sizes(height, width) if isinstance(engine, PaddedEngine) else []
