"""Whether the predicted classes come in other shares than among the validation images.

That is no drift: each image may be as usual as ever. But some classes are flagged more often than
others, so the flags' limit must follow the mix.

The most flags that in-distribution traffic explains.

docker/prometheus/rules.yml states `flag_limit` in PromQL, and a test holds the two equal.
A clean day may raise a false alert in three ways, with chances of 2%, 2% and 1%:
an unlucky calibration set, an unlucky window of all traffic, and one of a single source.

Counts of recent live images, over any window of up to a week.

Each source's last week under its own name, and through changes of head, for the overview.
"""

import math
import re
import time
from array import array
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from copy import copy
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import BaseModel, Field
from scipy.special import betaincinv, rel_entr

from ...models.base.backbone import Floats, Ints
from ...models.base.choices import Reason
from ...models.base.errors import quoted
from ...models.head.accuracy import MOST_CROWDING_CLASSES
from ...models.head.flag import Reference, flagged_ranks, is_flagged
from ...models.head.reasons import REASONS
from ..base.errors import InvalidRequestError
from ..inference.items import Scored

WINDOW_SECONDS = 300

_CALIBRATION_QUANTILE = 0.98
# A normal variable passes its root with a chance of 0.02 / 1440: 2% a day, at one look a minute.
_Z_SQUARED = 17.57


def rate_bound(group_sizes: Ints, rate: float) -> float:
    """A high quantile of the real false-flag rate, over draws of the calibration set.

    A group's n scores cut its images into n + 1 equally likely cells, and the flag takes the top
    ones. All groups' cells together follow a Dirichlet law, so the flagged share follows a Beta
    law. Ties can only lower that share.
    """
    cells = (group_sizes + 1).tolist()
    flagged = sum(flagged_ranks(each - 1, rate) for each in cells)
    # Small groups round the rate down, but the rate that the user chose is never drift.
    return max(rate, float(betaincinv(flagged, sum(cells) - flagged, _CALIBRATION_QUANTILE)))


def source_shares(sources: int) -> int:
    """Sources divide among themselves half the budget that all traffic together has."""
    return 2 * sources


def flag_limit(images: ArrayLike, bound: float, *, burst: float = 1, shares: int = 1) -> Floats:
    """More flags than this are drift, with a chance of 0.02 / 1440 / `shares` of being wrong.

    The Cornish–Fisher quantile of Binomial(images, bound), with a continuity correction, where
    each run of `burst` images counts as one draw. It errs on the high side.
    """
    images = np.asarray(images, np.float64)
    z_squared = _Z_SQUARED + 2 * np.log(shares)
    spread = np.sqrt(z_squared * burst * images * bound * (1 - bound))
    skew = (z_squared - 1) * max(1 - 2 * bound, 0) / 6
    return np.minimum(images * bound + spread + burst * (skew + 0.5), images)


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


MOST_SOURCES = 1000  # of a model. Past it, the one that has been silent longest is forgotten.

# For a plot of up to so many seconds, its step.
_HISTORY_STEPS = {300: 5, 3600: 60, 86400: 1800, WEEK: 3600}
_TIME, _HISTORY_IMAGES, _ACCEPTED, _HISTORY_FLAGS, _SQUARES = range(5)
_HISTORY_REASONS: dict[Reason, int] = {name: at for at, name in enumerate(REASONS, _SQUARES + 1)}
_HISTORY_CLASSES = _SQUARES + 1 + len(REASONS)  # the first of their columns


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
        self._totals = [0.0] * (_HISTORY_CLASSES + MOST_CROWDING_CLASSES)
        self.state: Hashable = None
        self._state_began = self._totals.copy()
        self._copies = {
            step: deque["array[float]"](maxlen=longest // step + 1)
            for longest, step in _HISTORY_STEPS.items()
        }

    def add(self, images: Iterable[Scored], state: Hashable) -> None:
        totals = self._totals
        totals[_TIME] = now = self._clock()
        if state != self.state:
            self.state, self._state_began = state, totals.copy()
        if now >= self._due:
            self._copy(now)
        for image in images:
            totals[_HISTORY_IMAGES] += 1
            totals[_ACCEPTED] += image.decision == "accept"
            totals[_SQUARES] += image.confidence**2
            if image.class_index < MOST_CROWDING_CLASSES:
                totals[_HISTORY_CLASSES + image.class_index] += 1
            if image.is_flagged:
                totals[_HISTORY_FLAGS] += 1
                for reason in image.reasons:
                    totals[_HISTORY_REASONS[reason]] += 1

    def recent(self, state: Hashable) -> Recent | None:
        """None if no image has come in this state within a week."""
        start = self._clock() - WEEK
        before = next(
            (copy for copy in self._copies[_HISTORY_STEPS[WEEK]] if copy[_TIME] >= start), None
        )
        if before is None or state != self.state:
            return None
        if self._state_began[_HISTORY_IMAGES] > before[_HISTORY_IMAGES]:
            before = self._state_began
        row = [round(now - then) for now, then in zip(self._totals, before, strict=True)]
        counts = Counts(
            row[_HISTORY_IMAGES],
            row[_HISTORY_FLAGS],
            self._totals[_SQUARES] - before[_SQUARES],
            Counter({name: row[at] for name, at in _HISTORY_REASONS.items() if row[at]}),
            Counter({index: count for index, count in enumerate(row[_HISTORY_CLASSES:]) if count}),
        )
        return Recent(before[_TIME], counts, row[_ACCEPTED])

    def plot(self) -> tuple[int, list[Point]]:
        """The finest step that reaches back to the first image, and the steps with traffic."""
        now = self._clock()
        age = min(now - self._copies[_HISTORY_STEPS[WEEK]][0][_TIME], WEEK)
        step = next(step for longest, step in _HISTORY_STEPS.items() if age <= longest)
        return step, [
            Point(
                start[_TIME] // step * step,
                *(
                    round(end[at] - start[at])
                    for at in (_HISTORY_IMAGES, _ACCEPTED, _HISTORY_FLAGS)
                ),
            )
            for start, end in pairwise([*self._copies[step], self._totals])
            if start[_TIME] >= now - WEEK
        ]

    def _copy(self, now: float) -> None:
        shortest = min(self._copies)
        self._due = (now // shortest + 1) * shortest
        for step, copies in self._copies.items():
            if not copies or copies[-1][_TIME] // step != now // step:
                kept = self._totals if step == _HISTORY_STEPS[WEEK] else self._totals[:_SQUARES]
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


# For windows of up to so many seconds, the step that their start is rounded down to.
_CLASS_MIX_STEPS = {300: 10, 3600: 300, 86400: 3600, 7 * 86400: 86400}
_LISTED = 10
# It bounds the chance that one look at usual traffic finds any class moved.
_FALSE_ALARM = 0.001
# A class's odds must change by this factor, however sure a smaller change is.
_LEAST_FACTOR = 1.5
_DEVIATIONS = 2.5


class MovedClass(BaseModel):
    label: str
    class_index: int
    usual_share: float = Field(description="Among the validation images.")
    share: float


class ClassMix(BaseModel):
    changed: bool
    moved: list[MovedClass] = Field(description=f"Up to {_LISTED} classes, the surest first.")
    ood_rate_allowance: float = Field(description="What this mix adds to the flags' bound.")


class UsualMix:
    def __init__(self, reference: Reference, classes: Sequence[str], rate: float) -> None:
        assert reference.predicted is not None
        self._classes = classes
        self._counts = np.bincount(reference.predicted, minlength=len(classes))
        flagged = is_flagged(reference.p_values(reference.scores, reference.predicted), rate)
        flags = np.bincount(reference.predicted, flagged, len(classes))
        # Two made-up images each, so that a class with few or none is never taken for known.
        self._rates = (flags + 2 * rate) / (self._counts + 2)
        cautious = (flags + 1) / (self._counts + 2)
        self._variances = cautious * (1 - cautious) / (self._counts + 3)

    @staticmethod
    def blend(parts: Sequence[tuple["UsualMix", int]]) -> "UsualMix":
        """What is usual where each of several heads has answered so many images."""
        mixes, images = zip(*parts, strict=True)
        weights, sizes = np.divide(images, sum(images)), [mix._counts.sum() for mix in mixes]
        counts, rates, variances = np.stack([[m._counts, m._rates, m._variances] for m in mixes], 1)
        shares = counts * (weights / sizes)[:, None]
        within_class = (shares + 1e-12) / (shares + 1e-12).sum(axis=0)
        blend = copy(mixes[0])
        # As many validation images as would give the shares the same variance.
        blend._counts = shares.sum(axis=0) / (weights**2 / sizes).sum()
        blend._rates = (within_class * rates).sum(axis=0)
        blend._variances = (within_class**2 * variances).sum(axis=0)
        return blend

    def compare(self, counts: Ints, flags: int, burst: float = 1) -> ClassMix:
        """A G-test of each class against the rest. The validation set is a sample too."""
        if not counts.any():
            return ClassMix(changed=False, moved=[], ood_rate_allowance=0)
        both = np.stack([self._counts, counts / burst])
        sizes = both.sum(axis=1, keepdims=True)
        shares, pooled = both / sizes, both.sum(axis=0) / sizes.sum()
        evidence = (sizes * (rel_entr(shares, pooled) + rel_entr(1 - shares, 1 - pooled))).sum(0)
        usual, now = shares
        odds = np.stack([now * (1 - usual), usual * (1 - now)])
        is_large = odds.max(axis=0) >= _LEAST_FACTOR * odds.min(axis=0)
        found = np.flatnonzero(is_large & (evidence > math.log(len(usual) / _FALSE_ALARM)))
        moved = [
            MovedClass(label=self._classes[c], class_index=c, usual_share=usual[c], share=now[c])
            for c in map(int, found[np.argsort(-evidence[found])][:_LISTED])
        ]
        rise = (now - usual) @ self._rates
        rise += _DEVIATIONS * math.sqrt((now - usual) ** 2 @ self._variances)
        # Outliers crowd into one class too, and must not excuse their own flags.
        is_excuse = moved and flags < counts.sum() / 2
        return ClassMix(
            changed=bool(moved),
            moved=moved,
            ood_rate_allowance=max(rise, 0) if is_excuse else 0,
        )


class ClassWindow:
    """One source's counts of each predicted class. As `Window`, in fewer and longer steps."""

    def __init__(self, classes: int, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock, self._due = clock, 0.0
        self._totals = [0] * classes
        self._copies = {
            step: deque[tuple[int, NDArray[np.uint32]]](maxlen=longest // step + 1)
            for longest, step in _CLASS_MIX_STEPS.items()
        }

    def add(self, class_index: int) -> None:
        if (now := self._clock()) >= self._due:
            shortest, totals = min(self._copies), self._wrapped()
            self._due = (now // shortest + 1) * shortest
            for step, copies in self._copies.items():
                if not copies or copies[-1][0] != now // step:
                    copies.append((int(now // step), totals))
        self._totals[class_index] += 1

    def counts(self, seconds: int) -> Ints:
        step = next(step for longest, step in _CLASS_MIX_STEPS.items() if seconds <= longest)
        first, totals = (int(self._clock()) - seconds + 1) // step, self._wrapped()
        before = next((copy for at, copy in self._copies[step] if at >= first), totals)
        return (totals - before).astype(int)

    def _wrapped(self) -> NDArray[np.uint32]:
        """Half the memory. Differences stay right when a total overflows."""
        return np.array(self._totals).astype(np.uint32)
