"""Counts of recent live images, over any window of up to a week."""

import re
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np

from ....models.base.arrays import Floats
from ....models.base.choices import Reason
from ....models.base.errors import quoted
from ....models.head.accuracy import MOST_CROWDING_CLASSES
from ....models.head.ood.reasons import REASONS
from ...base.errors import InvalidRequestError
from .formula import WINDOW_SECONDS

_DAY = 86400
WEEK = 7 * _DAY
_UNITS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": _DAY}
# For windows of up to so many seconds, the step that their start is rounded down to.
_STEPS = {WINDOW_SECONDS: 1, 3600: 10, _DAY: 300, WEEK: 6 * 3600}

_IMAGES, _FLAGS = range(2)
_REASONS: dict[Reason, int] = {name: at for at, name in enumerate(REASONS, 2)}
_CLASSES = 2 + len(_REASONS)  # the first of their columns


def window_seconds(text: str) -> int:
    written = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?)([smhd]?)", text)
    seconds = float(written[1]) * _UNITS[written[2]] if written else 0
    if not 1 <= seconds <= WEEK:
        raise InvalidRequestError(
            f"window is {quoted(text)}, but must be a time from one second to one week, "
            "such as 300 (seconds), 15m, 1h or 7d."
        )
    return round(seconds)


@dataclass(slots=True)
class Counts:
    images: int = 0
    flags: int = 0
    squared_confidence: float = 0.0  # the sum
    reasons: Counter[Reason] = field(default_factory=Counter)
    classes: Counter[int] = field(default_factory=Counter)  # those that an estimator may read

    def __iadd__(self, other: Self) -> Self:
        self.images += other.images
        self.flags += other.flags
        self.squared_confidence += other.squared_confidence
        self.reasons += other.reasons
        self.classes += other.classes
        return self


class _Copy(NamedTuple):
    counts: np.ndarray  # in 32 bits, to save memory: a difference is right even if they wrap
    squares: Floats


class Window:
    """Running totals, a row a source, and copies of them from earlier times.

    A window is the difference from one copy, so neither memory nor the time of an answer grows
    with the traffic or the window's length.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._second: int | None = None
        self._rows: dict[str, int] = {}
        self._totals = np.zeros((0, _CLASSES + MOST_CROWDING_CLASSES), np.int64)
        self._squares = np.zeros(0)
        # For each size of step: the steps with traffic, by number, and the totals at their start.
        self._copies = {
            step: deque[tuple[int, _Copy]](maxlen=longest // step + 1)
            for longest, step in _STEPS.items()
        }

    def add(
        self,
        source: str,
        *,
        flagged: bool,
        confidence: float = 0,
        class_index: int = 0,
        reasons: Sequence[Reason] = (),
    ) -> None:
        if (now := int(self._clock())) != self._second:
            self._begin(now)
        if source not in self._rows:
            self._rows[source] = len(self._totals)
            self._totals = np.pad(self._totals, [(0, 1), (0, 0)])
            self._squares = np.append(self._squares, 0)
        row = self._totals[self._rows[source]]
        row[_IMAGES] += 1
        self._squares[self._rows[source]] += confidence**2
        if class_index < MOST_CROWDING_CLASSES:
            row[_CLASSES + class_index] += 1
        if flagged:
            row[_FLAGS] += 1
            for reason in reasons:
                row[_REASONS[reason]] += 1

    def by_source(self, seconds: int = WINDOW_SECONDS) -> dict[str, Counts]:
        step = next(step for longest, step in _STEPS.items() if seconds <= longest)
        first = (int(self._clock()) - seconds + 1) // step
        counts, squares = now = self._copy()
        before = next((copy for at, copy in self._copies[step] if at >= first), now)
        for part, earlier in zip(now, before, strict=True):
            part[: len(earlier)] -= earlier  # Later sources had no row then.
        rows = zip(self._rows, counts.tolist(), squares.tolist(), strict=True)
        return {source: _counts(row, square) for source, row, square in rows if row[_IMAGES]}

    def _copy(self) -> _Copy:
        return _Copy(self._totals.astype(np.uint32), self._squares.copy())

    def _begin(self, second: int) -> None:
        self._second, totals = second, self._copy()
        for step, copies in self._copies.items():
            if not copies or copies[-1][0] != second // step:
                copies.append((second // step, totals))


def _counts(row: list[int], squared_confidence: float) -> Counts:
    reasons = Counter[Reason]({name: row[at] for name, at in _REASONS.items() if row[at]})
    classes = Counter({index: count for index, count in enumerate(row[_CLASSES:]) if count})
    return Counts(row[_IMAGES], row[_FLAGS], squared_confidence, reasons, classes)
