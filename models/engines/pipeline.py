"""Decode a stream of images and run the network on it, on every core and in order."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from threading import Semaphore
from typing import Generic, NamedTuple, Self, TypeVar

import numpy as np

from ..base.errors import ImageError
from ..base.machine import available_cpus, memory_limit
from ..base.processes import ARE_SUPPORTED
from ..images.batches import Decoded, DecoderPool, Source, decode_one, gather_readable, read_file
from ..images.preprocessing import Preprocessing
from .base import Engine
from .batcher import Batcher

Key = TypeVar("Key")
Output = TypeVar("Output")

_PHOTO_VALUES = 3 * 224 * 224
_MOST_IMAGES_A_BATCH = 128
# Files wait here undecoded, so a batch of very large ones is cut short.
_BYTES_A_BATCH = 32 << 20
# Each may hold a decoded photo of some hundred megabytes.
_MOST_DECODERS = 8
# Processes take about half a second to start.
_FEWEST_FOR_PROCESSES = 1000
_MOST_PROCESSES = 64
# Of the machine's memory. Half of that is the decoding budget, and the network needs some too.
_ROOM_A_PROCESS = 512 << 20
# On larger inputs a CPU's network is so slow that threads keep up with many more cores.
_SMALL_PIXELS = 128 * 128


class Batch(NamedTuple, Generic[Key, Output]):
    rows: list[tuple[Key, int | ImageError]]  # each image's row in `output`, or why it has none
    output: Output | None  # None if no image was readable


class Batching(NamedTuple):
    """How to feed an engine. The default suits one that spreads each call over all cores."""

    calls: int = 1  # at once
    batch_values: int = 16 * _PHOTO_VALUES
    # Whether other threads decode while the engine runs, or each caller does for itself.
    decodes_ahead: bool = True
    processes: int = 0  # that decode in place of threads
    in_powers_of_two: bool = False  # A GPU would pad any other batch.

    @classmethod
    def for_one_thread(cls, engine: Engine) -> Self:
        """For an engine opened with threads=1. One call a core is the fastest way on a CPU."""
        if engine.device == "cpu":
            # Small batches, so that the cores finish together.
            return cls(available_cpus(), 4 * _PHOTO_VALUES, decodes_ahead=False)
        return cls.for_all_threads(engine)

    @classmethod
    def for_all_threads(cls, engine: Engine) -> Self:
        """For an engine that was opened with a thread for each core."""
        if engine.device == "cpu":
            return cls()
        # On a GPU one batch runs, one is copied, and the heads of two are computed. Each is the
        # largest that it takes, so that it joins no other.
        return cls(4, 64 * _PHOTO_VALUES, in_powers_of_two=True)

    def with_processes(self, engine: Engine, preprocessing: Preprocessing, images: int) -> Self:
        """Where they pay. Only for a job that has the machine to itself."""
        cpus = available_cpus()
        if engine.device != "cpu":
            outruns_threads = cpus >= 4
        else:
            outruns_threads = cpus >= (8 if math.prod(preprocessing.size) <= _SMALL_PIXELS else 32)
        if not (ARE_SUPPORTED and outruns_threads and images >= _FEWEST_FOR_PROCESSES):
            return self
        return self._replace(
            processes=min(cpus, _MOST_PROCESSES, memory_limit() // _ROOM_A_PROCESS)
        )


def run_in_order(
    images: Iterable[tuple[Key, Source]],
    preprocessing: Preprocessing,
    run: Callable[[np.ndarray], Output],
    batching: Batching | None = None,
) -> Iterator[Batch[Key, Output]]:
    """Reads only a few batches ahead of the one that it yields.

    `run` is called on threads, with what `Preprocessing.gather` gives.
    """
    batching = batching or Batching()
    fitting = batching.batch_values // math.prod(preprocessing.shape)
    size = min(max(fitting, 1), _MOST_IMAGES_A_BATCH)
    if batching.in_powers_of_two:
        size = 2 ** (size.bit_length() - 1)
    if not batching.processes:
        # Threads that read for themselves wait for the GIL after each system call: 15% slower.
        images = ((key, read_file(source)) for key, source in images)
    decoding, running = Semaphore(_MOST_DECODERS), Semaphore(batching.calls)
    threads = ThreadPoolExecutor(min(available_cpus(), _MOST_DECODERS), "decode")
    processes = DecoderPool(batching.processes, preprocessing, size)
    being_decoded = batching.processes or batching.decodes_ahead
    callers = ThreadPoolExecutor(batching.calls + being_decoded, "batch")

    def decode(sources: Sequence[Source]) -> Decoded:
        # To send arrays that need no work would cost more than it saves.
        is_sent = batching.processes and not all(_is_ready(x, preprocessing) for x in sources)
        if is_sent and (decoded := processes.decode(sources)):
            return decoded
        with decoding:
            each = threads.map if batching.decodes_ahead else map
            outcomes = list(each(partial(decode_one, preprocessing), sources))
        return gather_readable(preprocessing, outcomes)

    def work(waiting: list[tuple[Key, Source]]) -> Batch[Key, Output]:
        keys, sources = zip(*waiting, strict=True)
        rows, pixels = decode(sources)
        with running:
            output = None if pixels is None else run(pixels)
        return Batch(list(zip(keys, rows, strict=True)), output)

    with ExitStack() as stack:
        stack.callback(callers.shutdown, cancel_futures=True)
        stack.callback(threads.shutdown, cancel_futures=True)
        stack.callback(processes.close)
        if batching.calls > 1:
            from threadpoolctl import threadpool_limits

            # Idle BLAS threads spin on the cores that the other calls need.
            stack.enter_context(threadpool_limits(1, user_api="blas"))
        started: deque[Future[Batch[Key, Output]]] = deque()
        for waiting in _batches(images, size):
            started.append(callers.submit(work, waiting))
            # Twice the calls, so that none idles while an earlier, slower batch is awaited.
            if len(started) >= 2 * batching.calls + batching.processes:
                yield started.popleft().result()
        while started:
            yield started.popleft().result()


def _batches(images: Iterable[tuple[Key, Source]], size: int) -> Iterator[list[tuple[Key, Source]]]:
    """With no limit in time, so that timing never decides which images run together."""
    waiting = Batcher[tuple[Key, Source]]()
    for key, image in images:
        held = len(image) if isinstance(image, bytes) else getattr(image, "nbytes", 0)
        waiting.add((key, image), size=held)
        if waiting.is_due(size, max_bytes=_BYTES_A_BATCH):
            yield waiting.take(size)
    if waiting.images:
        yield waiting.take(size)


def _is_ready(source: Source, preprocessing: Preprocessing) -> bool:
    return isinstance(source, np.ndarray) and source.shape == (*preprocessing.size, 3)
