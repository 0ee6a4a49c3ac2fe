"""Counts of recent images and flags."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from .formula import WINDOW_SECONDS


@dataclass(slots=True)
class Counts:
    images: int = 0
    flags: int = 0


class Window:
    """Kept by the second, so that memory does not grow with the traffic."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._seconds = deque[tuple[int, dict[str, Counts]]](maxlen=WINDOW_SECONDS)

    def add(self, source: str, *, flagged: bool) -> None:
        now = int(self._clock())
        if not self._seconds or self._seconds[-1][0] != now:
            self._seconds.append((now, {}))
        counts = self._seconds[-1][1].setdefault(source, Counts())
        counts.images += 1
        counts.flags += flagged

    def by_source(self) -> dict[str, Counts]:
        start = int(self._clock()) - WINDOW_SECONDS
        totals: dict[str, Counts] = {}
        for second, sources in self._seconds:
            if second > start:
                for source, counts in sources.items():
                    total = totals.setdefault(source, Counts())
                    total.images += counts.images
                    total.flags += counts.flags
        return totals
