"""Counts of recent live images by source, over any window of up to a week.

`Traffic` files each image in the windows of its head, for drift.py, and in the history of its
source, for overview.py. Each keeps running totals, and snapshots of them from earlier times. A
window is the difference from one snapshot, so neither memory nor time grows with the traffic.
"""

import math
import re
import time
from array import array
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import pairwise
from typing import Any, Generic, NamedTuple, Self, TypeVar
from weakref import WeakValueDictionary

import numpy as np
from pydantic import BaseModel, Field

from ...models.base.arguments import UNNAMED
from ...models.base.backbone import Ints
from ...models.base.choices import Reason
from ...models.base.errors import quoted
from ...models.head.accuracy import MOST_CROWDING_CLASSES
from ...models.images.reasons import REASONS
from ...models.predictor import Predictor
from ..base.errors import InvalidRequestError
from ..inference.guards import Guards, SourceKey
from ..inference.items import Scored
from ..registry.catalog import Models
from .metrics import SeriesByVersion, SourceLabels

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


class PlotStep(BaseModel):
    time: datetime = Field(description="Its start.")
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

    def plot(self, now: float) -> tuple[int, list[PlotStep]]:
        """The finest step that reaches back to the first image, and the steps with traffic."""
        step, ring = self._hourly.ring(WEEK)
        if (age := now - ring[0][_TIME]) <= _DAY:
            step, ring = self._finer.ring(age)
        columns = {"images": _ROW + _IMAGES, "accepted": _ACCEPTED, "flags": _ROW + _FLAGS}
        return step, [
            PlotStep(
                time=datetime.fromtimestamp(start[_TIME] // step * step, UTC),
                **{name: round(end[at] - start[at]) for name, at in columns.items()},
            )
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


@dataclass(slots=True)
class Period:
    """The time since a source's images last changed, or changed back."""

    changed_since: float
    start: float
    images: int = 0


class Answered:
    """By one head. Each part is by the label of the source."""

    def __init__(self, classes: int) -> None:
        self.window = Window()
        self.classes = defaultdict[str, ClassWindow](lambda: ClassWindow(classes))
        self.periods: dict[str, Period] = {}


class Traffic:
    """Used from the event loop only."""

    def __init__(self, models: Models, guards: Guards, sources: SourceLabels) -> None:
        self._models, self._guards, self._sources = models, guards, sources
        self._started = time.time()
        self.histories = defaultdict[str, Histories](Histories)  # by model
        # For each head of a version, its live images and its pinned ones.
        self._versions = SeriesByVersion[dict[str, tuple[Answered, Answered]]]((), models.loaded)
        # Versions that share a head share the first, so a source's new head restarts no other's.
        self._live = WeakValueDictionary[tuple[str, str], Answered]()

    def observe(self, predictor: Predictor, batch: Sequence[Scored]) -> None:
        # A candidate's window is to become the serving one.
        counted = ("live",) if predictor in self._models.candidates() else ("live", "pinned")
        by_source = defaultdict[str, list[Scored]](list)
        for image in batch:
            if image.traffic in counted:
                by_source[image.source].append(image)
        for source, images in by_source.items():
            answered, now = self.answered(predictor, source), time.monotonic()
            label, state = self._sources.label(source), self._state(predictor, source)
            for image in images:
                answered.window.add(label, image, now)
                answered.classes[label].add(image.class_index, now)
            if predictor in self._models:
                self.histories[predictor.name].add(source, images, state, time.time())
            period, (_, since) = answered.periods.get(label), state
            if period is None or period.changed_since != since:
                # Before this server started, a source that is trusted now may have been in doubt.
                start = since or (time.time() if period else self._started)
                period = answered.periods[label] = Period(since, start)
            period.images += len(images)

    def answered(self, predictor: Predictor, source: str) -> Answered:
        """By the head that answers this source."""
        key, head = (predictor.name, predictor.version), predictor.head_version(source)
        live, pinned = self._versions.open(key, lambda: self._start(predictor))[head]
        if predictor in (serving := (*self._models, *self._models.candidates())):
            return live
        # Pinned images must not start the alerts of a version that serves with the same head.
        is_shared = any(s.name == predictor.name and head in s.head_versions for s in serving)
        return pinned if is_shared else live

    def by_source(self, predictor: Predictor, seconds: int) -> dict[str, Counts]:
        """Less what the bundle's own head answered for a source before that had one."""
        found, now = {}, time.monotonic()
        for head in (UNNAMED, *predictor.source_heads):
            window = self.answered(predictor, head).window
            for label, counts in window.by_source(seconds, now).items():
                if predictor.head_version(label) == predictor.head_version(head):
                    found[label] = counts
        return found

    def recent(self, predictor: Predictor, source: str) -> Recent | None:
        """Since its images or its head last changed, and for a week at most."""
        history = self.histories[predictor.name].get(source)
        return history and history.recent(self._state(predictor, source), time.time())

    def _state(self, predictor: Predictor, source: str) -> tuple[str, float]:
        key = SourceKey.of(predictor, source)
        return key.head, self._guards.changed_since(key)

    def _start(self, predictor: Predictor) -> dict[str, tuple[Answered, Answered]]:
        self._sources.add_heads(predictor.source_heads)
        for gone in self.histories.keys() - {each.name for each in self._models.rollouts()}:
            del self.histories[gone]
        heads = {}
        for source in (UNNAMED, *predictor.source_heads):
            head, classes = predictor.head_version(source), predictor.for_source(source).classes
            live = self._live.setdefault((predictor.name, head), Answered(len(classes)))
            heads[head] = live, Answered(len(classes))
        return heads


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
