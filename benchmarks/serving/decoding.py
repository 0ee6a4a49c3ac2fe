"""The ceiling that a GPU's server cannot pass: processes that only decode and resize."""

import time
from collections.abc import Sequence
from functools import partial
from itertools import cycle
from pathlib import Path

from threadpoolctl import threadpool_limits

from laplace_serve.models.base.processes import keep_freed_memory
from laplace_serve.models.bundle.bundle import read_manifest
from laplace_serve.models.images.preprocessing import Preprocessing

from .together import together


def decoding_rate(bundle: Path, files: Sequence[Path], processes: int, seconds: float) -> float:
    """Images a second, from files in memory to uint8 pixels of the network's size."""
    work = partial(_rate, read_manifest(bundle).preprocessing, seconds)
    return sum(together(work, [files] * processes))


def _rate(preprocessing: Preprocessing, seconds: float, files: Sequence[Path]) -> float:
    keep_freed_memory()  # as in the server
    contents = cycle([file.read_bytes() for file in files])
    preprocessing.decode(next(contents))
    with threadpool_limits(1):  # as in the server
        began, count = time.perf_counter(), 0
        while not count or time.perf_counter() - began < seconds:
            preprocessing.decode(next(contents))
            count += 1
        return count / (time.perf_counter() - began)
