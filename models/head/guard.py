"""The guard: whether a stream of images may still be trusted with the error budget.

Two sequential tests. `ChangeTest` needs no labels: it is Page's CUSUM on the rank of each image's
`ood_score` among the validation images. `is_over_budget` bets against the budget on labelled
answers. docs/method.md#the-guard has the formulas, and benchmarks/field/guard.py the error rates.

Page (1954), Continuous inspection schemes. Shin, Ramdas and Rinaldo (2022), E-detectors: a
nonparametric framework for sequential change detection.
"""

import math
from array import array
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass

import numpy as np
from typing_extensions import TypedDict

from ..base.backbone import Bools, Floats
from ..base.choices import Reason
from .flag import Reference

# The level at which a stream counts as changed. It may rise to CEILING, and is trusted again at 0.
LIMIT = 5.0
CEILING = 8.0

# The first images of all new sources form one more stream, so that no number of names escapes.
# While that is in doubt, a new source starts in doubt, at a level that a few usual images clear.
NEW_NAMES = "\nnew names"  # No source's name has a control character.
NEW_NAME_LEVEL = 1.0

_MIN_OF_A_CLASS = 20
_UNIFORM_VARIANCE = 1 / 12
# How far one class's mean rank lies from a half: among its own images, and among those of all.
_OWN_BIAS, _POOLED_BIAS = 0.03, 0.125
_MIN_ALLOWANCE, _DEVIATIONS = 0.05, 2.5
_REPEAT_MEMORY = 30  # images

# While the budget holds, a stop within n accepted images has a chance of at most n / this.
_STOPPING_WEALTH = 100_000
_ONE_BET_WEALTH = 10_000  # The chance is at most 1 / this for each order that it is tried on.
# Each bet is the best one against errors with so many times the budget's odds.
_ODDS = np.array([2.5, 5.0, 12.0])

_MAX_DESCRIBED_STOPS = 5


@dataclass(slots=True)
class Stream:
    """All that the test remembers of a stream."""

    has_changed: bool = False
    level: float = 0.0
    last_class: int = -1
    repeats: float = 0.0  # the recent share of images with the class of the one before


def open_stream(source: str, with_heads: Container[str], count_name: Callable[[], bool]) -> Stream:
    """At a source's first image. `count_name` adds it to NEW_NAMES: is that now in doubt?"""
    is_new_name = source != NEW_NAMES and source not in with_heads
    return Stream(True, NEW_NAME_LEVEL) if is_new_name and count_name() else Stream()


class ChangeTest:
    def __init__(self, reference: Reference, offsets: Floats | None = None) -> None:
        """`offsets` are by predicted class, and bring each true class's mean `excess` to 0."""
        pooled = array("d", np.sort(reference.scores))
        self._ranked, self._class_variances = [], []
        for own in reference.by_class():
            is_enough = len(own) >= _MIN_OF_A_CLASS
            self._ranked.append(array("d", own) if is_enough else pooled)
            self._class_variances.append(
                _UNIFORM_VARIANCE / len(own) + _OWN_BIAS**2 if is_enough else _POOLED_BIAS**2
            )
        self._variance = _UNIFORM_VARIANCE / len(pooled)
        classes = len(self._ranked)
        self._offsets = [0.0] * classes if offsets is None else offsets.tolist()
        # Of two classes, a run of the harder one is labelled about half and half, like a mix.
        self._expected_repeats = 1 / classes if classes > 2 else 0

    def excess(self, class_index: int, ood_score: float) -> float:
        """How far the score's rank, from 0 to 1, lies above the usual one."""
        ranked = self._ranked[class_index]
        below = (bisect_left(ranked, ood_score) + bisect_right(ranked, ood_score)) / 2
        return (below + 0.5) / (len(ranked) + 1) - 0.5 - self._offsets[class_index]

    def add(self, stream: Stream, class_index: int, ood_score: float, burst: float = 1) -> bool:
        """Take the stream's next image in, and say whether the stream is now in doubt.

        `burst` images in a row are near copies, and so count as one.
        """
        excess = self.excess(class_index, ood_score)
        # The validation set is only a sample, so usual ranks average near a half, not at it. The
        # classes' errors cancel in mixed traffic, and do not in a run of one class.
        is_repeat = class_index == stream.last_class
        stream.repeats += (is_repeat - stream.repeats) / (_REPEAT_MEMORY * burst)
        stream.last_class = class_index
        lopsided = max(stream.repeats - self._expected_repeats, 0)
        variance = self._variance + lopsided * self._class_variances[class_index]
        allowance = _MIN_ALLOWANCE + _DEVIATIONS * math.sqrt(variance)
        stream.level = min(max(stream.level + (excess - allowance) / burst, 0.0), CEILING)
        stream.has_changed = stream.level > (0 if stream.has_changed else LIMIT)
        return stream.has_changed


def is_over_budget(wrong: Bools, budget: float, *, one_bet: bool = False) -> bool:
    """Whether these accepted answers, in their order, show at any point more errors than allowed.

    A new bet starts at each answer, so that a good year cannot hide a bad day (Shiryaev-Roberts).
    Each error only ever adds evidence. So an answer with no label may stand as a right one, and
    the test stays valid whichever answers are labelled, and however often it is made.
    `one_bet`, from the first answer, is for an order into which later answers are inserted.
    """
    rates = _ODDS * budget / (1 - budget + _ODDS * budget)
    gains = np.log(np.where(wrong[:, None], rates / budget, (1 - rates) / (1 - budget)))
    totals = gains.cumsum(axis=0)
    wealth = totals if one_bet else totals + np.logaddexp.accumulate(gains - totals, axis=0)
    mixed = np.logaddexp.reduce(wealth, axis=1) - math.log(len(_ODDS))
    return bool((mixed >= math.log(_ONE_BET_WEALTH if one_bet else _STOPPING_WEALTH)).any())


class Stop(TypedDict):
    """A stretch of images that the guard found changed. Rows count from 1, in the data's order."""

    first_row: int
    first_input: str | None
    last_row: int
    trusted_again: bool  # after `last_row`
    ood_reasons: dict[Reason, int]  # its flagged images by their first reason


class GuardedRun:
    """The change test on one pass through a data set, with a record of where it stopped."""

    def __init__(self, test: ChangeTest) -> None:
        self.stops: list[Stop] = []
        self._test, self._stream = test, Stream()

    def add(
        self, row: int, input: str | None, class_index: int, score: float, reasons: Sequence[Reason]
    ) -> bool:
        """Whether the stream is in doubt at this image. Only a flagged one has `reasons`."""
        was_in_doubt = self._stream.has_changed
        if not self._test.add(self._stream, class_index, score):
            if was_in_doubt:
                self.stops[-1]["trusted_again"] = True
            return False
        if not was_in_doubt:
            self.stops.append(
                Stop(
                    first_row=row,
                    first_input=input,
                    last_row=row,
                    trusted_again=False,
                    ood_reasons={},
                )
            )
        stop = self.stops[-1]
        stop["last_row"] = row
        for reason in reasons[:1]:
            stop["ood_reasons"][reason] = stop["ood_reasons"].get(reason, 0) + 1
        return True


def describe_stops(stops: Sequence[Stop], *, decides: bool) -> list[str]:
    """A sentence a stop. `decides` is whether the bundle has an error budget."""
    sentences = []
    for stop in stops[:_MAX_DESCRIBED_STOPS]:
        name = f" ({stop['first_input']})" if stop["first_input"] else ""
        where = f"at row {stop['first_row']:,}{name}"
        start = f"Stopped accepting {where}, because the images changed"
        commonest = Counter(stop["ood_reasons"]).most_common(1)
        cause = "".join(f", mostly: {reason.replace('_', ' ')}" for reason, _ in commonest)
        end = "They are still unusual at the end."
        if stop["trusted_again"]:
            end = f"They are usual again after row {stop['last_row']:,}."
        start = start if decides else f"The images changed {where}"
        sentences.append(f"{start} (source_changed{cause}). {end}")
    if more := len(stops) - len(sentences):
        sentences.append(f"They changed {more:,} more time(s).")
    return sentences
