"""Decode a stream of images on a few threads, one batch ahead of the network."""

import math
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from .arrays import Floats
from .engines import available_cpus
from .errors import ImageError
from .preprocessing import ImageInput, Preprocessing

Key = TypeVar("Key")
Output = TypeVar("Output")

_VALUES_A_BATCH = 16 * 3 * 224 * 224
_MOST_IMAGES_A_BATCH = 128
# Files wait here undecoded, so a batch of very large ones is cut short.
_BYTES_A_BATCH = 64 << 20
# Each thread may hold a decoded photo of some hundred megabytes.
_MOST_THREADS = 8

_Pending = list[tuple[Key, Future[Floats] | ImageError]]


@dataclass(frozen=True)
class Batch(Generic[Key, Output]):
    rows: list[tuple[Key, int | ImageError]]  # each image's row in `output`, or why it has none
    output: Output | None  # None if no image was readable


def run_in_order(
    images: Iterable[tuple[Key, ImageInput | ImageError]],
    preprocessing: Preprocessing,
    run: Callable[[Floats], Output],
) -> Iterator[Batch[Key, Output]]:
    size = min(max(_VALUES_A_BATCH // math.prod(preprocessing.shape), 1), _MOST_IMAGES_A_BATCH)
    remaining = iter(images)
    pool = ThreadPoolExecutor(min(available_cpus(), _MOST_THREADS), "decode")

    def start_batch() -> _Pending[Key]:
        pending: _Pending[Key] = []
        held = 0
        for key, image in remaining:
            if isinstance(image, ImageError):
                pending.append((key, image))
            else:
                pending.append((key, pool.submit(preprocessing.prepare, image)))
                held += len(image) if isinstance(image, bytes) else 0
            if len(pending) == size or held > _BYTES_A_BATCH:
                break
        return pending

    try:
        current = start_batch()
        while current:
            following = start_batch()
            yield _finish(current, run)
            current = following
    finally:
        pool.shutdown(cancel_futures=True)


def _finish(pending: _Pending[Key], run: Callable[[Floats], Output]) -> Batch[Key, Output]:
    rows: list[tuple[Key, int | ImageError]] = []
    pixels: list[Floats] = []
    for key, work in pending:
        try:
            if isinstance(work, ImageError):
                raise work
            pixels.append(work.result())
            rows.append((key, len(pixels) - 1))
        except ImageError as error:
            rows.append((key, error))
    return Batch(rows, run(np.stack(pixels)) if pixels else None)
