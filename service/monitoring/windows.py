"""Counts of recent live images, over any window of up to a week.

Each class here keeps running totals, and snapshots of them from earlier times. A window is the
difference from one snapshot, so neither memory nor the time of an answer grows with the traffic.
"""

import math
import re
from array import array
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Generic, NamedTuple, Self, TypeVar

import numpy as np

from ...models.base.backbone import Ints
from ...models.base.choices import Reason
from ...models.base.errors import quoted
from ...models.head.accuracy import MOST_CROWDING_CLASSES
from ...models.head.reasons import REASONS
from ..base.errors import InvalidRequestError
from ..inference.items import Scored

WINDOW_SECONDS = 300
_HOUR, _DAY = 3600, 86400
WEEK = 7 * _DAY
MOST_SOURCES = 1000  # of a model's histories. Past it, the one silent for longest is forgotten.

_UNITS = {"": 1, "s": 1, "m": 60, "h": _HOUR, "d": _DAY}
# For windows of up to so many seconds, the step that their start is rounded down to.
_WINDOW_STEPS = {WINDOW_SECONDS: 1, _HOUR: 10, _DAY: 300, WEEK: 6 * _HOUR}
_CLASS_STEPS = {WINDOW_SECONDS: 10, _HOUR: 300, _DAY: _HOUR, WEEK: _DAY}
_PLOT_STEPS = {WINDOW_SECONDS: 5, _HOUR: 60, _DAY: 1800}

# The columns of a row of counts.
_IMAGES, _FLAGS = range(2)
_REASONS: dict[Reason, int] = {name: at for at, name in enumerate(REASONS, 2)}
_FIRST_CLASS = 2 + len(REASONS)
_WIDTH = _FIRST_CLASS + MOST_CROWDING_CLASSES
# A history has three more before such a row.
_TIME, _ACCEPTED, _SQUARES, _ROW = range(4)

Snapshot = TypeVar("Snapshot", bound=Sequence[Any])  # Its first item is its time.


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


class _Snapshots(Generic[Snapshot]):
    """A ring for each size of step, with one from the start of each step that had traffic."""

    def __init__(self, steps: dict[int, int]) -> None:
        self.due = -math.inf  # when the next is
        self._rings = {
            longest: (step, deque[Snapshot](maxlen=longest // step + 1))
            for longest, step in steps.items()
        }

    def add(self, snapshot: Snapshot) -> None:
        now = snapshot[0]
        self.due = min((now // step + 1) * step for step, _ in self._rings.values())
        for step, ring in self._rings.values():
            if not ring or ring[-1][0] // step != now // step:
                ring.append(snapshot)

    def ring(self, seconds: float) -> tuple[int, deque[Snapshot]]:
        """The finest that reaches back so far, and its step."""
        return next(each for longest, each in self._rings.items() if seconds <= longest)

    def before(self, seconds: int, now: float) -> Snapshot | None:
        """The totals at the start of a window. None if it has no images."""
        step, ring = self.ring(seconds)
        start = (int(now) - seconds + 1) // step * step
        return next((each for each in ring if each[0] >= start), None)


class Window:
    """The `Counts` of each source."""

    def __init__(self) -> None:
        self._rows = defaultdict[str, list[int]](lambda: [0] * _WIDTH)
        self._squares = defaultdict[str, float](float)
        self._snapshots = _Snapshots[tuple[float, np.ndarray, np.ndarray]](_WINDOW_STEPS)

    def add(self, source: str, image: Scored, now: float) -> None:
        if now >= self._snapshots.due:
            self._snapshots.add((now, *self._totals()))
        _count(image, self._rows[source])
        self._squares[source] += image.confidence**2

    def by_source(self, seconds: int, now: float) -> dict[str, Counts]:
        if not (before := self._snapshots.before(seconds, now)):
            return {}
        rows, squares = totals = self._totals()
        for part, earlier in zip(totals, before[1:], strict=True):
            if len(earlier):  # Later sources had no row then.
                part[: len(earlier)] -= earlier
        found = zip(self._rows, rows.tolist(), squares.tolist(), strict=True)
        return {source: _counts(row, square) for source, row, square in found if row[_IMAGES]}

    def _totals(self) -> tuple[np.ndarray, np.ndarray]:
        return _wrapped(list(self._rows.values())), np.array(list(self._squares.values()))


class ClassWindow:
    """One source's count of each predicted class, in fewer and longer steps."""

    def __init__(self, classes: int) -> None:
        self._totals = [0] * classes
        self._snapshots = _Snapshots[tuple[float, np.ndarray]](_CLASS_STEPS)

    def add(self, class_index: int, now: float) -> None:
        if now >= self._snapshots.due:
            self._snapshots.add((now, _wrapped(self._totals)))
        self._totals[class_index] += 1

    def counts(self, seconds: int, now: float) -> Ints:
        totals, before = _wrapped(self._totals), self._snapshots.before(seconds, now)
        return (totals - (before[1] if before else totals)).astype(int)


class Point(NamedTuple):
    time: float  # at which its step starts
    images: int
    accepted: int
    flags: int


class Recent(NamedTuple):
    since: float
    counts: Counts
    accepted: int


class SourceHistory:
    """A source's last week, through changes of head, for the overview.

    Figures reach back no further than the present `state`: a fault that began an hour ago must not
    drown in a good week. The plot does.
    """

    def __init__(self) -> None:
        self._totals = [0.0] * (_ROW + _WIDTH)
        self._state: Hashable = None
        self._state_began = self._totals.copy()
        self._hourly = _Snapshots["array[float]"]({WEEK: _HOUR})
        self._finer = _Snapshots["array[float]"](_PLOT_STEPS)  # only of what the plot shows

    def add(self, image: Scored, state: Hashable, now: float) -> None:
        totals = self._totals
        totals[_TIME] = now
        if state != self._state:
            self._state, self._state_began = state, totals.copy()
        if now >= self._finer.due:
            self._finer.add(array("d", totals[: _ROW + _FLAGS + 1]))
            self._hourly.add(array("d", totals))
        totals[_ACCEPTED] += image.decision == "accept"
        totals[_SQUARES] += image.confidence**2
        _count(image, totals, _ROW)

    def recent(self, state: Hashable, now: float) -> Recent | None:
        """None if no image has come in this state within a week."""
        hours = self._hourly.ring(WEEK)[1]
        before = next((each for each in hours if each[_TIME] >= now - WEEK), None)
        if before is None or state != self._state:
            return None
        before = max(before, self._state_began, key=lambda totals: totals[_ROW + _IMAGES])
        rise = [total - earlier for total, earlier in zip(self._totals, before, strict=True)]
        counts = _counts(list(map(round, rise[_ROW:])), rise[_SQUARES])
        return Recent(before[_TIME], counts, round(rise[_ACCEPTED]))

    def plot(self, now: float) -> tuple[int, list[Point]]:
        """The finest step that reaches back to the first image, and the steps with traffic."""
        step, ring = self._hourly.ring(WEEK)
        if (age := now - ring[0][_TIME]) <= _DAY:
            step, ring = self._finer.ring(age)
        columns = _ROW + _IMAGES, _ACCEPTED, _ROW + _FLAGS
        return step, [
            Point(start[_TIME] // step * step, *(round(end[at] - start[at]) for at in columns))
            for start, end in pairwise([*ring, self._totals])
            if start[_TIME] >= now - WEEK
        ]


class Histories(OrderedDict[str, SourceHistory]):
    """One model's, by source."""

    def add(self, source: str, images: Iterable[Scored], state: Hashable, now: float) -> None:
        if source not in self:
            self[source] = SourceHistory()
            if len(self) > MOST_SOURCES:
                self.popitem(last=False)
        self.move_to_end(source)
        for image in images:
            self[source].add(image, state, now)


def _count(image: Scored, row: list[Any], offset: int = 0) -> None:
    row[offset + _IMAGES] += 1
    if image.class_index < MOST_CROWDING_CLASSES:
        row[offset + _FIRST_CLASS + image.class_index] += 1
    if image.is_flagged:
        row[offset + _FLAGS] += 1
        for reason in image.reasons:
            row[offset + _REASONS[reason]] += 1


def _counts(row: list[int], squared_confidence: float) -> Counts:
    reasons = Counter[Reason]({name: row[at] for name, at in _REASONS.items() if row[at]})
    classes = Counter({index: count for index, count in enumerate(row[_FIRST_CLASS:]) if count})
    return Counts(row[_IMAGES], row[_FLAGS], squared_confidence, reasons, classes)


def _wrapped(totals: list[Any]) -> np.ndarray:
    """In 32 bits, for half the memory. A difference is right even if a total has overflowed."""
    return np.array(totals, np.int64).astype(np.uint32)
