"""A simulated GPU: it sleeps for a batch's time, and replays what the network said of each image.

It leaves out what a real one costs its host: launching kernels, and waiting on the driver.
"""

import math
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np

from laplace_serve.models.base.backbone import Activations, Normalisation
from laplace_serve.models.bundle.load_check import expand, new_patterns

if TYPE_CHECKING:
    from laplace_serve.models import Predictor

# Images a second by batch size, for ResNet-50 in float16: benchmarks/gpu/README.md#gpu-speed.
_H200_RATES = {1: 677, 16: 4606, 64: 7405}
_GRID = 4


def h200_seconds(batch: int) -> float:
    times = [size / rate for size, rate in _H200_RATES.items()]
    return float(np.interp(batch, list(_H200_RATES), times))


class Recording(NamedTuple):
    """A row for each of some images, and for the load check's inputs."""

    marks: np.ndarray
    features: np.ndarray
    stages: np.ndarray

    @classmethod
    def of(cls, predictor: "Predictor", files: Iterable[Path]) -> Self:
        preprocessing = predictor.preprocessing
        probes = expand(new_patterns(preprocessing.shape[0]), *preprocessing.size)

        def rows(pixels: np.ndarray) -> tuple[np.ndarray, ...]:
            return _marks(pixels, None), *predictor.engine.run(pixels)

        parts = [rows(preprocessing.prepare(file.read_bytes())[None]) for file in files]
        parts.append(rows(preprocessing.normalise(probes)))
        return cls(*map(np.concatenate, zip(*parts, strict=True)))


class SimulatedRunner:
    name, device, precision, fixed_batch = "simulated", "cuda:0", "float16", None

    def __init__(self, recording: Recording, seconds: Callable[[int], float]) -> None:
        self._recording, self._seconds = recording, seconds
        self._half_norms = (recording.marks**2).sum(axis=1) / 2
        self._spare = defaultdict[int, list[bytearray]](list)

    def host_buffer(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """Reused, as torch reuses pinned memory. Fresh pages would cost more than the copy."""
        size = math.prod(shape) * dtype.itemsize
        try:
            memory = self._spare[size].pop()
        except IndexError:
            memory = bytearray(size)
        buffer = np.ndarray(shape, dtype, memory)
        weakref.finalize(buffer, self._spare[size].append, memory)
        return buffer

    def upload(self, pixels: np.ndarray, normalisation: Normalisation | None) -> np.ndarray:
        return _marks(pixels, normalisation)

    def run(self, pixels: np.ndarray) -> Activations:
        """Each image gets the row of the nearest recorded one, so a mix-up changes its label."""
        end = time.perf_counter() + self._seconds(len(pixels))
        marks, *parts = self._recording
        rows = (pixels @ marks.T - self._half_norms).argmax(axis=1)
        activations = Activations(*(part[rows] for part in parts))
        time.sleep(max(end - time.perf_counter(), 0))
        return activations


def _marks(pixels: np.ndarray, normalisation: Normalisation | None) -> np.ndarray:
    """A few of each image's values, which are enough to tell it from the others."""
    levels = pixels if normalisation else pixels.transpose(0, 2, 3, 1)
    down, across = (max(side // _GRID, 1) for side in levels.shape[1:3])
    few = levels[:, down // 2 :: down, across // 2 :: across]
    planes = normalisation.apply(few) if normalisation else few.transpose(0, 3, 1, 2)
    return planes.reshape(len(planes), -1).copy()
