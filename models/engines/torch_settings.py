"""Torch's settings for our own calls, leaving those of the host program as they are."""

import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar

import torch

Result = TypeVar("Result")

_MOST_CALLERS = 256  # Threads start only as calls overlap.
_changing_threads = threading.Lock()
_changing_tf32 = threading.Lock()


def limit_this_thread(threads: int) -> None:
    """For a new thread of our own. Torch keeps a count for each, and a default for new ones."""
    with _changing_threads:
        default = torch.get_num_threads()
        torch.set_num_threads(threads)
        # That set the default too, and only another thread can put it back without undoing ours.
        other = threading.Thread(target=torch.set_num_threads, args=(default,))
        other.start()
        other.join()


def run_limited(threads: int, work: Callable[[], Result]) -> Result:
    return _pool(threads, os.getpid()).submit(work).result()


@cache
def _pool(threads: int, _process: int) -> ThreadPoolExecutor:
    """By process, since a forked one has none of its parent's threads."""
    return ThreadPoolExecutor(_MOST_CALLERS, "torch", limit_this_thread, (threads,))


@contextmanager
def without_tf32() -> Iterator[None]:
    """TF32 keeps ten bits of mantissa, which is enough to change a close label.

    Torch has only switches for the whole process. A CUDA graph replays the kernels that were
    chosen as it was recorded, so the switches seldom change.
    """
    backends: Any = torch.backends
    with _changing_tf32:
        switches = (backends.cuda.matmul, backends.cudnn.conv)
        changed = [switch for switch in switches if switch.fp32_precision == "tf32"]
        for switch in changed:
            switch.fp32_precision = "ieee"
        try:
            yield
        finally:
            for switch in changed:
                switch.fp32_precision = "tf32"
