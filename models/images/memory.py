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

# Enough for an upright JPEG of 24 megapixels.
_ORDINARY_BYTES = 128 * 2**20
_ASSUMED_MEMORY = 8 * 2**30  # where the system does not tell


class _Line:
    """The pictures of one kind: ordinary or large."""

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
        self._ordinary, self._large = _Line(), _Line()

    def take(self, claim: "Claim") -> None:
        line = self._line(claim)
        with self._changed:
            line.waiting.append(claim)
            try:
                while line.waiting[0] is not claim or not self._fits(claim):
                    self._changed.wait()
                line.held += claim.size
            except BaseException:  # Ctrl-C
                claim.size = 0
                raise
            finally:
                line.waiting.remove(claim)
                self._wake()

    def give_back(self, claim: "Claim") -> None:
        line = self._line(claim)
        if line is self._large and self._after_large:
            self._after_large()
        with self._changed:
            line.held -= claim.size
            self._wake()

    def _line(self, claim: "Claim") -> _Line:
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
            self.budget.take(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        while error is not None:  # Its frames hold the half-decoded picture.
            traceback.clear_frames(error.__traceback__)
            error = error.__cause__
        self._release()

    def _release(self) -> None:
        if self.size:
            self.budget.give_back(self)
            self.size = 0


@cache
def default_budget() -> Budget:
    return Budget(memory_limit() // 2)


def memory_limit(root: Path = Path("/")) -> int:
    """The machine's memory, or the tightest cgroup limit on this process if that is less."""
    limits = []
    with suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for file in _limit_files(root):
        with suppress(OSError, ValueError):  # No such file, or "max".
            limits.append(int(file.read_text()))
    return min((limit for limit in limits if limit > 0), default=_ASSUMED_MEMORY)


def _limit_files(root: Path) -> list[Path]:
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return []
    files = []
    for line in lines:
        controllers, _, group = line.partition(":")[2].partition(":")
        if controllers in ("", "memory"):
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            # A parent's limit binds too, and a container may see its own group as the mount's top.
            mount, own = root / "sys/fs/cgroup" / controllers, Path(group.lstrip("/"))
            files += [mount / folder / name for folder in (own, *own.parents)]
    return files
