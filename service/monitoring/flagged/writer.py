"""One thread that does disk work in order, behind a queue with a bound."""

import logging
import queue
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, Literal, TypeVar

logger = logging.getLogger(__name__)

MAX_TASKS = 1024
MAX_BYTES = 128 * 2**20
_CHORE_SECONDS = 5
_QUIET_SECONDS = 60

T = TypeVar("T")
# Each has the bounds to itself, so that a flood of flags costs no label and none of the sample.
Lane = Literal["requests", "sample", "other images"]


class Writer:
    def __init__(self, chore: Callable[[], None]) -> None:
        """`chore` runs at the start, and then every few seconds."""
        self._chore = chore
        self._tasks = queue.SimpleQueue[tuple[Callable[[], Any], int, Lane, Future[Any]]]()
        self._lock = threading.Lock()  # guards the two below, and is never held for disk work
        self._count, self._size = Counter[Lane](), Counter[Lane]()
        self._quiet_until = 0.0

    def start(self) -> None:
        # A daemon, so that a disk that hangs cannot keep the process from ending.
        threading.Thread(target=self._work, name="flagged-writer", daemon=True).start()

    def submit(
        self, task: Callable[[], T], size: int = 0, lane: Lane = "requests"
    ) -> Future[T | None] | None:
        """Never waits. None if the queue is full; the result is None if the task fails."""
        with self._lock:
            if self._count[lane] >= MAX_TASKS or self._size[lane] + size > MAX_BYTES:
                return None
            self._count[lane] += 1
            self._size[lane] += size
        future = Future[T | None]()
        future.set_running_or_notify_cancel()  # It is done even if its caller stops waiting.
        self._tasks.put((task, size, lane, future))
        return future

    def _work(self) -> None:
        while True:
            self._attempt(self._chore)
            until = time.monotonic() + _CHORE_SECONDS
            while (left := until - time.monotonic()) > 0:
                with suppress(queue.Empty):
                    self._run(*self._tasks.get(timeout=left))

    def _run(self, task: Callable[[], Any], size: int, lane: Lane, future: Future[Any]) -> None:
        result = self._attempt(task)
        with self._lock:
            self._count[lane] -= 1
            self._size[lane] -= size
        future.set_result(result)

    def _attempt(self, task: Callable[[], T]) -> T | None:
        try:
            return task()
        except Exception as error:
            if time.monotonic() >= self._quiet_until:
                self._quiet_until = time.monotonic() + _QUIET_SECONDS
                logger.error(
                    "The flagged store cannot be written (%s). Predictions go on. "
                    "Check the volume of --flagged-dir.",
                    error,
                    exc_info=not isinstance(error, OSError),
                )
        return None
