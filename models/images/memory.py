"""One allowance of memory for all the pictures that are being decoded at once."""

import os
import threading
import traceback
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Self

from ..base.cgroups import memory_limits

# Enough for an upright JPEG of 24 megapixels.
_ORDINARY_BYTES = 128 * 2**20
_ASSUMED_MEMORY = 8 * 2**30  # where the system does not tell


class _Queue:
    """The claims of one kind: ordinary or large."""

    def __init__(self) -> None:
        self.held = 0
        self.waiting: deque[Claim] = deque()


class Budget:
    """First come, first served, but large pictures always leave room for an ordinary one."""

    def __init__(self, total: int, after_large: Callable[[], None] | None = None) -> None:
        """`after_large` runs on a large picture's thread, before the next one gets its memory."""
        self.total = total
        self._after_large = after_large
        self.ordinary = min(_ORDINARY_BYTES, total // 4)  # A picture that takes more is large.
        self.largest = total - self.ordinary
        self._changed = threading.Condition(threading.Lock())
        self._ordinary, self._large = _Queue(), _Queue()

    def acquire(self, claim: "Claim") -> None:
        queue = self._queue(claim)
        with self._changed:
            queue.waiting.append(claim)
            try:
                while queue.waiting[0] is not claim or not self._fits(claim):
                    self._changed.wait()
                queue.held += claim.size
            except BaseException:  # Ctrl-C
                claim.size = 0
                raise
            finally:
                queue.waiting.remove(claim)
                self._wake()

    def release(self, claim: "Claim") -> None:
        queue = self._queue(claim)
        if queue is self._large and self._after_large:
            self._after_large()
        with self._changed:
            queue.held -= claim.size
            self._wake()

    def _queue(self, claim: "Claim") -> _Queue:
        return self._large if claim.size > self.ordinary else self._ordinary

    def _fits(self, claim: "Claim") -> bool:
        ordinary, large = self._ordinary, self._large
        if claim.size > self.ordinary:
            return large.held + claim.size <= min(self.largest, self.total - ordinary.held)
        # Room is kept for the next large picture, or a stream of ordinary ones would starve it.
        kept = max(large.held, large.waiting[0].size if large.waiting else 0)
        return ordinary.held + claim.size + kept <= self.total

    def _wake(self) -> None:
        if self._ordinary.waiting or self._large.waiting:
            self._changed.notify_all()


class Claim:
    """One picture's share of a budget, which is given back when its `with` block ends."""

    def __init__(self, budget: Budget | None = None) -> None:
        self.budget = budget or default_budget()
        self.size = 0

    def reserve(self, size: int) -> None:
        """Wait for so many bytes in all. A picture too large for the budget gets all it can."""
        size = min(size, self.budget.largest)
        if size > self.size:
            self._release()  # Two that wait while they hold memory could wait for each other.
            self.size = size
            self.budget.acquire(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        while error is not None:  # Its frames hold the half-decoded picture.
            traceback.clear_frames(error.__traceback__)
            error = error.__cause__
        self._release()

    def _release(self) -> None:
        if self.size:
            self.budget.release(self)
            self.size = 0


@cache
def default_budget() -> Budget:
    return Budget(memory_limit() // 2)


def memory_limit(root: Path = Path("/")) -> int:
    """The machine's memory, or the tightest cgroup limit on this process if that is less."""
    limits = memory_limits(root)
    with suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    return min((limit for limit in limits if limit > 0), default=_ASSUMED_MEMORY)
