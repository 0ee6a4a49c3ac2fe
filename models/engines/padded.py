"""The batcher of a GPU. It joins the calls that wait, and pads them to one of a few sizes.

A call that finds the device idle runs at once. While one batch runs, the next is filled.
There are few sizes because each new one costs the device a search for kernels.
"""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, Protocol

import numpy as np

from ..base.backbone import Activations, Normalisation
from .base import DeviceEngine

# Past 8, less than half of a batch is padding.
BATCH_SIZES = (1, 8, 16, 32, 64)
# Bounds the device's memory where images are large.
_MOST_PIXELS = 64 * 224 * 224
_BATCHES_UNDER_WAY = 2


class Runner(Protocol):
    """A network on a device. Only `run` is kept to one thread."""

    name: str
    device: str
    precision: str
    fixed_batch: int | None  # the one size that its network takes, if so

    def host_buffer(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """Unfilled memory that the device reads quickly."""
        ...

    def upload(self, pixels: np.ndarray, normalisation: Normalisation | None) -> Any:
        """What can be done for a batch while another runs, such as a copy to the device."""
        ...

    def run(self, pixels: Any) -> Activations:
        """For what `upload` gave."""
        ...


class _Call(NamedTuple):
    pixels: np.ndarray
    normalisation: Normalisation | None
    answer: Future[Activations]

    def can_join(self, other: "_Call") -> bool:
        is_alike = self.pixels.shape[1:] == other.pixels.shape[1:]
        return is_alike and self.normalisation == other.normalisation

    def sides(self) -> tuple[int, ...]:
        return self.pixels.shape[1:3] if self.normalisation else self.pixels.shape[2:]


class PaddedEngine(DeviceEngine):
    def __init__(self, start: Callable[[], Runner]) -> None:
        # CUDA's current device and cuDNN's plans belong to a thread, so one thread makes every
        # call, and what is warmed stays warm.
        self._device = ThreadPoolExecutor(1, "device")
        self._feeders = ThreadPoolExecutor(_BATCHES_UNDER_WAY, "feeder")
        self._lock, self._waiting = threading.Lock(), deque[_Call]()
        self._runner = runner = self._device.submit(start).result()
        self.name, self.device, self.precision = runner.name, runner.device, runner.precision

    def batch_sizes(self, height: int, width: int) -> list[int]:
        if self._runner.fixed_batch:
            return [self._runner.fixed_batch]
        return [size for size in BATCH_SIZES if size == 1 or size * height * width <= _MOST_PIXELS]

    def run(self, pixels: np.ndarray, normalisation: Normalisation | None = None) -> Activations:
        step = self.batch_sizes(*_Call(pixels, normalisation, Future()).sides())[-1]
        calls = [
            _Call(pixels[start : start + step], normalisation, Future())
            for start in range(0, len(pixels), step)
        ]
        with self._lock:
            self._waiting += calls
        for _ in calls:  # A turn for each, though an earlier turn may take it along.
            self._feeders.submit(self._feed)
        pieces = [call.answer.result() for call in calls]
        return Activations(*map(np.concatenate, zip(*pieces, strict=True)))

    def _feed(self) -> None:
        if not (calls := self._take_batch()):
            return
        try:
            uploaded = self._runner.upload(self._padded(calls), calls[0].normalisation)
            activations = self._device.submit(self._runner.run, uploaded).result()
        except Exception as error:
            for call in calls:
                call.answer.set_exception(error)
            return
        start = 0
        for call in calls:
            rows = slice(start, start := start + len(call.pixels))
            call.answer.set_result(Activations(*(part[rows] for part in activations)))

    def _take_batch(self) -> list[_Call]:
        with self._lock:
            if not self._waiting:
                return []
            calls = [first := self._waiting.popleft()]
            room = self.batch_sizes(*first.sides())[-1] - len(first.pixels)
            for call in [self._waiting.popleft() for _ in range(len(self._waiting))]:
                if len(call.pixels) <= room and call.can_join(first):
                    calls.append(call)
                    room -= len(call.pixels)
                else:
                    self._waiting.append(call)
            return calls

    def _padded(self, calls: list[_Call]) -> np.ndarray:
        first, count = calls[0], sum(len(call.pixels) for call in calls)
        size = next(size for size in self.batch_sizes(*first.sides()) if size >= count)
        dtype = np.dtype(np.uint8 if first.normalisation else np.float32)
        buffer = self._runner.host_buffer((size, *first.pixels.shape[1:]), dtype)
        np.concatenate([call.pixels for call in calls], out=buffer[:count])
        buffer[count:] = 0
        return buffer
