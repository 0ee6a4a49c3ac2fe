"""Each source's last week under its own name, and through changes of head, for the overview."""

import time
from array import array
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Hashable, Iterable
from itertools import pairwise
from typing import NamedTuple

from ....models.base.choices import Reason
from ....models.head.accuracy import MOST_CROWDING_CLASSES
from ....models.head.ood.reasons import REASONS
from ...inference.observations import Scored
from .window import WEEK, Counts

MOST_SOURCES = 1000  # of a model. Past it, the one that has been silent longest is forgotten.

# For a plot of up to so many seconds, its step.
_STEPS = {300: 5, 3600: 60, 86400: 1800, WEEK: 3600}
_TIME, _IMAGES, _ACCEPTED, _FLAGS, _SQUARES = range(5)
_REASONS: dict[Reason, int] = {name: at for at, name in enumerate(REASONS, _SQUARES + 1)}
_CLASSES = _SQUARES + 1 + len(REASONS)  # the first of their columns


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
    """Running totals and earlier copies of them, as in `Window`.

    Figures reach back no further than the present `state`: a fault that began an hour ago must not
    drown in a good week. The plot does.
    """

    def __init__(self, clock: Callable[[], float] = time.time) -> None:
        self._clock, self._due = clock, 0.0
        self._totals = [0.0] * (_CLASSES + MOST_CROWDING_CLASSES)
        self.state: Hashable = None
        self._state_began = self._totals.copy()
        self._copies = {
            step: deque["array[float]"](maxlen=longest // step + 1)
            for longest, step in _STEPS.items()
        }

    def add(self, images: Iterable[Scored], state: Hashable) -> None:
        totals = self._totals
        totals[_TIME] = now = self._clock()
        if state != self.state:
            self.state, self._state_began = state, totals.copy()
        if now >= self._due:
            self._copy(now)
        for image in images:
            totals[_IMAGES] += 1
            totals[_ACCEPTED] += image.decision == "accept"
            totals[_SQUARES] += image.confidence**2
            if image.class_index < MOST_CROWDING_CLASSES:
                totals[_CLASSES + image.class_index] += 1
            if image.is_flagged:
                totals[_FLAGS] += 1
                for reason in image.reasons:
                    totals[_REASONS[reason]] += 1

    def recent(self, state: Hashable) -> Recent | None:
        """None if no image has come in this state within a week."""
        start = self._clock() - WEEK
        before = next((copy for copy in self._copies[_STEPS[WEEK]] if copy[_TIME] >= start), None)
        if before is None or state != self.state:
            return None
        if self._state_began[_IMAGES] > before[_IMAGES]:
            before = self._state_began
        row = [round(now - then) for now, then in zip(self._totals, before, strict=True)]
        counts = Counts(
            row[_IMAGES],
            row[_FLAGS],
            self._totals[_SQUARES] - before[_SQUARES],
            Counter({name: row[at] for name, at in _REASONS.items() if row[at]}),
            Counter({index: count for index, count in enumerate(row[_CLASSES:]) if count}),
        )
        return Recent(before[_TIME], counts, row[_ACCEPTED])

    def plot(self) -> tuple[int, list[Point]]:
        """The finest step that reaches back to the first image, and the steps with traffic."""
        now = self._clock()
        age = min(now - self._copies[_STEPS[WEEK]][0][_TIME], WEEK)
        step = next(step for longest, step in _STEPS.items() if age <= longest)
        return step, [
            Point(
                start[_TIME] // step * step,
                *(round(end[at] - start[at]) for at in (_IMAGES, _ACCEPTED, _FLAGS)),
            )
            for start, end in pairwise([*self._copies[step], self._totals])
            if start[_TIME] >= now - WEEK
        ]

    def _copy(self, now: float) -> None:
        shortest = min(self._copies)
        self._due = (now // shortest + 1) * shortest
        for step, copies in self._copies.items():
            if not copies or copies[-1][_TIME] // step != now // step:
                kept = self._totals if step == _STEPS[WEEK] else self._totals[:_SQUARES]
                copies.append(array("d", kept))


class Histories(OrderedDict[str, SourceHistory]):
    """One model's, by source."""

    def add(self, source: str, images: Iterable[Scored], state: Hashable) -> None:
        if source not in self:
            self[source] = SourceHistory()
            if len(self) > MOST_SOURCES:
                self.popitem(last=False)
        self.move_to_end(source)
        self[source].add(images, state)
