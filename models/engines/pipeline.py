"""Decode a stream of images and run the network on it, on every core and in order."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from threading import Semaphore
from typing import Generic, NamedTuple, Self, TypeVar

from ..base.arrays import Floats
from ..base.errors import ImageError
from ..images.preprocessing import ImageInput, Preprocessing
from . import Engine, available_cpus

Key = TypeVar("Key")
Output = TypeVar("Output")

_PHOTO_VALUES = 3 * 224 * 224
_MOST_IMAGES_A_BATCH = 128
# Files wait here undecoded, so a batch of very large ones is cut short.
_BYTES_A_BATCH = 32 << 20
# Each may hold a decoded photo of some hundred megabytes.
_MOST_DECODERS = 8

_Waiting = list[tuple[Key, ImageInput | ImageError]]


@dataclass(frozen=True)
class Batch(Generic[Key, Output]):
    rows: list[tuple[Key, int | ImageError]]  # each image's row in `output`, or why it has none
    output: Output | None  # None if no image was readable


class Batching(NamedTuple):
    """How to feed an engine. The default suits one that spreads each call over all cores."""

    calls: int = 1  # at once
    batch_values: int = 16 * _PHOTO_VALUES
    # Whether other threads decode while the engine runs, or each caller does for itself.
    decodes_ahead: bool = True

    @classmethod
    def for_one_thread(cls, engine: Engine) -> Self:
        """For an engine opened with threads=1. One call a core is the fastest way on a CPU."""
        if engine.device == "cpu":
            # Small batches, so that the cores finish together.
            return cls(available_cpus(), 4 * _PHOTO_VALUES, decodes_ahead=False)
        return cls(2, 32 * _PHOTO_VALUES)  # One is on the GPU while the other's head is computed.


def run_in_order(
    images: Iterable[tuple[Key, ImageInput | ImageError]],
    preprocessing: Preprocessing,
    run: Callable[[Floats], Output],
    batching: Batching | None = None,
) -> Iterator[Batch[Key, Output]]:
    """Reads only a few batches ahead of the one that it yields. `run` is called on threads."""
    batching = batching or Batching()
    fitting = batching.batch_values // math.prod(preprocessing.shape)
    size = min(max(fitting, 1), _MOST_IMAGES_A_BATCH)
    decoding, running = Semaphore(_MOST_DECODERS), Semaphore(batching.calls)
    decoders = ThreadPoolExecutor(min(available_cpus(), _MOST_DECODERS), "decode")
    callers = ThreadPoolExecutor(batching.calls + batching.decodes_ahead, "batch")

    def prepare(image: ImageInput | ImageError) -> Floats | ImageError:
        try:
            return image if isinstance(image, ImageError) else preprocessing.decode(image)
        except ImageError as error:
            return error

    def work(waiting: _Waiting[Key]) -> Batch[Key, Output]:
        keys, contents = zip(*waiting, strict=True)
        with decoding:
            prepared = list((decoders.map if batching.decodes_ahead else map)(prepare, contents))
        rows, decoded = _readable(keys, prepared)
        pixels = preprocessing.stack(decoded) if decoded else None
        with running:
            return Batch(rows, None if pixels is None else run(pixels))

    with ExitStack() as stack:
        stack.callback(callers.shutdown, cancel_futures=True)
        stack.callback(decoders.shutdown, cancel_futures=True)
        if batching.calls > 1:
            from threadpoolctl import threadpool_limits

            # Idle BLAS threads spin on the cores that the other calls need.
            stack.enter_context(threadpool_limits(1, user_api="blas"))
        started: deque[Future[Batch[Key, Output]]] = deque()
        for waiting in _batches(images, size):
            started.append(callers.submit(work, waiting))
            # Twice the calls, so that none idles while an earlier, slower batch is awaited.
            if len(started) >= 2 * batching.calls:
                yield started.popleft().result()
        while started:
            yield started.popleft().result()


def _batches(
    images: Iterable[tuple[Key, ImageInput | ImageError]], size: int
) -> Iterator[_Waiting[Key]]:
    waiting: _Waiting[Key] = []
    held = 0
    for key, image in images:
        waiting.append((key, image))
        held += len(image) if isinstance(image, bytes) else getattr(image, "nbytes", 0)
        if len(waiting) == size or held > _BYTES_A_BATCH:
            yield waiting
            waiting, held = [], 0
    if waiting:
        yield waiting


def _readable(
    keys: Iterable[Key], prepared: list[Floats | ImageError]
) -> tuple[list[tuple[Key, int | ImageError]], list[Floats]]:
    rows: list[tuple[Key, int | ImageError]] = []
    pixels: list[Floats] = []
    for key, outcome in zip(keys, prepared, strict=True):
        if isinstance(outcome, ImageError):
            rows.append((key, outcome))
        else:
            rows.append((key, len(pixels)))
            pixels.append(outcome)
    return rows, pixels
