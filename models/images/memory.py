"""A bound on the pixels that are being decoded at once.

A file of 3 kB can hold 81 million pixels, so a picture is counted from its header, before any is
allocated. decoding.py says how many bytes each kind of pixel counts for.
"""

import threading
import traceback
from collections.abc import Callable
from typing import Self

from ..base.machine import memory_limit

# Enough for an upright JPEG of 24 megapixels.
_ORDINARY_BYTES = 128 * 2**20


class Budget:
    """First come, first served, but large pictures always leave room for an ordinary one."""

    def __init__(self, total: int, after_large: Callable[[], None] | None = None) -> None:
        """`after_large` runs on a large picture's thread, before the next one gets its memory."""
        self.total, self._after_large = total, after_large
        self.ordinary = min(_ORDINARY_BYTES, total // 4)  # A picture that takes more is large.
        self.largest = total - self.ordinary
        self._changed = threading.Condition(threading.Lock())
        self._claims: list[Claim] = []  # granted or waiting, the oldest first

    def acquire(self, claim: "Claim") -> None:
        with self._changed:
            self._claims.append(claim)
            self._changed.wait_for(lambda: self._fits(claim))

    def release(self, claim: "Claim") -> None:
        if claim.size > self.ordinary and self._after_large:
            self._after_large()
        with self._changed:
            self._claims.remove(claim)
            self._changed.notify_all()

    def _fits(self, claim: "Claim") -> bool:
        """Beside all older claims, so that no later one can starve it."""
        sizes = [each.size for each in self._claims[: self._claims.index(claim) + 1]]
        # What large pictures want beyond their share, they must wait for.
        excess = max(sum(size for size in sizes if size > self.ordinary) - self.largest, 0)
        if claim.size > self.ordinary and excess:
            return False
        return sum(sizes) - excess <= self.total


class Claim:
    """One picture's share of a budget, which is given back when its `with` block ends."""

    def __init__(self, budget: Budget | None = None) -> None:
        self.budget = budget or DEFAULT_BUDGET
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


# Made at import: decoders start together, and on first use each would make one of its own.
DEFAULT_BUDGET = Budget(memory_limit() // 2)
