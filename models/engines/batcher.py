"""Gathers waiting images into batches.

`Batcher` does so for the server's scheduler, for offline work (pipeline.py), and for a GPU, whose
`PaddedEngine` joins the calls of all threads and processes. Each says when its batches are due.
"""

import math
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import pairwise
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np

from ..base.backbone import Activations, Normalisation, concatenate, select
from .base import DeviceEngine

Item = TypeVar("Item")

# Few, because each new one costs a GPU a search for kernels. Past 8, less than half is padding.
BATCH_SIZES = (1, 8, 16, 32, 64)
# Bounds the device's memory where images are large.
_MOST_PIXELS = 64 * 224 * 224
_BATCHES_UNDER_WAY = 2


class _Waiting(NamedTuple, Generic[Item]):
    item: Item
    kind: object
    images: int
    size: int
    since: float


class Batcher(Generic[Item]):
    """Items that wait for a batch, in the order of their arrival. Threads must hold a lock."""

    def __init__(self) -> None:
        self._waiting = deque[_Waiting[Item]]()
        self.images = self._bytes = 0

    @property
    def oldest(self) -> Item:
        return self._waiting[0].item

    def add(self, item: Item, *, kind: object = None, images: int = 1, size: int = 0) -> None:
        """Only items of equal `kind` share a batch. `size` is in bytes."""
        self._waiting.append(_Waiting(item, kind, images, size, time.monotonic()))
        self.images += images
        self._bytes += size

    def is_due(
        self, images: int, *, max_bytes: float = math.inf, max_seconds: float = math.inf
    ) -> bool:
        """Whether so many images wait, or those that do are too large or too old to wait longer."""
        return bool(self._waiting) and (
            self.images >= images
            or self._bytes > max_bytes
            or time.monotonic() - self._waiting[0].since > max_seconds
        )

    def take(self, room: int) -> list[Item]:
        """The oldest item, and the next ones of its kind that fit a batch of `room` images."""
        kind, batch, passed = self._waiting[0].kind, [], []
        while self._waiting and room > 0:
            entry = self._waiting.popleft()
            if batch and (entry.kind != kind or entry.images > room):
                passed.append(entry)
                continue
            batch.append(entry.item)
            room -= entry.images
            self.images -= entry.images
            self._bytes -= entry.size
        self._waiting.extendleft(reversed(passed))
        return batch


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
    batch_sizes: list[int]
    answer: Future[Activations]


class PaddedEngine(DeviceEngine):
    """Joins the calls that wait for a GPU, and pads them to one of a few sizes.

    A call that finds the device idle runs at once. While one batch runs, the next is filled.
    """

    def __init__(self, start: Callable[[], Runner]) -> None:
        # CUDA's current device and cuDNN's plans belong to a thread, so one thread makes every
        # call, and what is warmed stays warm.
        self._device = ThreadPoolExecutor(1, "device")
        self._feeders = ThreadPoolExecutor(_BATCHES_UNDER_WAY, "feeder")
        self._lock, self._waiting = threading.Lock(), Batcher[_Call]()
        self._runner = runner = self._device.submit(start).result()
        self.name, self.device, self.precision = runner.name, runner.device, runner.precision

    def batch_sizes(self, height: int, width: int) -> list[int]:
        if self._runner.fixed_batch:
            return [self._runner.fixed_batch]
        return [size for size in BATCH_SIZES if size == 1 or size * height * width <= _MOST_PIXELS]

    def run(self, pixels: np.ndarray, normalisation: Normalisation | None = None) -> Activations:
        sizes = self.batch_sizes(*(pixels.shape[1:3] if normalisation else pixels.shape[2:]))
        kind = pixels.shape[1:], normalisation
        calls = [
            _Call(pixels[start : start + sizes[-1]], normalisation, sizes, Future())
            for start in range(0, len(pixels), sizes[-1])
        ]
        with self._lock:
            for call in calls:
                self._waiting.add(call, kind=kind, images=len(call.pixels))
        for _ in calls:  # A turn for each, though an earlier turn may take it along.
            self._feeders.submit(self._feed)
        return concatenate([call.answer.result() for call in calls])

    def _feed(self) -> None:
        with self._lock:
            if not self._waiting.images:
                return
            calls = self._waiting.take(self._waiting.oldest.batch_sizes[-1])
        try:
            uploaded = self._runner.upload(self._padded(calls), calls[0].normalisation)
            activations = self._device.submit(self._runner.run, uploaded).result()
            edges = np.cumsum([0, *(len(call.pixels) for call in calls)])
            answers = [select(activations, slice(*rows)) for rows in pairwise(edges)]
        except Exception as error:  # Or the callers would wait for ever.
            for call in calls:
                call.answer.set_exception(error)
        else:
            for call, answer in zip(calls, answers, strict=True):
                call.answer.set_result(answer)

    def _padded(self, calls: list[_Call]) -> np.ndarray:
        first, count = calls[0], sum(len(call.pixels) for call in calls)
        size = next(size for size in first.batch_sizes if size >= count)
        dtype = np.dtype(np.uint8 if first.normalisation else np.float32)
        buffer = self._runner.host_buffer((size, *first.pixels.shape[1:]), dtype)
        np.concatenate([call.pixels for call in calls], out=buffer[:count])
        buffer[count:] = 0
        return buffer
