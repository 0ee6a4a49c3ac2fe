"""Fit what decides on an answer: the confidence from which it is accepted, and the guard.

The confidence comes from Learn then Test. Thresholds are tested from high to low, and the walk ends
at the first that fails. Neither the thresholds nor the start depend on which answers are wrong, so
the tests need no correction.

Angelopoulos, Bates, Candès, Jordan and Lei (2021), Learn then Test: calibrating predictive
algorithms to achieve risk control.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.linalg import lsqr
from scipy.special import bdtr, ndtri, pdtrc

from ...models.base.backbone import Bools, Floats, Ints
from ...models.head.flag import Reference
from ...models.head.guard import ChangeTest
from ...models.head.head import NEVER, Budgets

_RISK = 0.1  # that the validation set is so lucky a draw that the promise fails
_STANDARD_BUDGETS = (0.01, 0.02, 0.05, 0.1)
_POWER = 0.8  # the odds that the number of images advised is enough
_MIN_GROWTH = 1.25  # The best stretch is picked in hindsight, and these images did fail.
_OFFSET_RIDGE = 4  # as many images that say that an offset is 0


@dataclass(frozen=True)
class Ranking:
    """The validation images that are not flagged, the most confident first."""

    confidence: Floats
    errors: Ints  # among the first 1, 2, …
    images: int  # with the flagged ones

    @classmethod
    def of(cls, confidence: Floats, correct: Bools, flagged: Bools) -> Self:
        order = np.flatnonzero(~flagged)[np.argsort(-confidence[~flagged], kind="stable")]
        return cls(confidence[order], np.cumsum(~correct[order], dtype=np.int64), len(confidence))

    def threshold(self, max_error: float) -> float:
        counts, allowed = self._checkpoints(max_error)
        if not len(counts):
            return NEVER
        # Near the top there are too few images to prove anything, and further down too many
        # errors. Start where the confidences themselves give the best odds of passing.
        expected = np.cumsum(1 - self.confidence)[counts - 1]
        start = int(pdtrc(allowed, expected.clip(min=0)).argmin())
        passes = self.errors[counts[start:] - 1] <= allowed[start:]
        passed = len(passes) if passes.all() else int(passes.argmin())
        return float(self.confidence[counts[start + passed - 1] - 1]) if passed else NEVER

    def budgets(self, max_error: float | None) -> Budgets:
        errors = sorted({*_STANDARD_BUDGETS, max_error or _STANDARD_BUDGETS[0]})
        thresholds = np.array([self.threshold(error) for error in errors])
        shares = (self.confidence >= thresholds[:, None]).sum(axis=1) / max(self.images, 1)
        return Budgets(np.array(errors), thresholds, shares)

    def images_to_prove(self, max_error: float) -> int | None:
        """Roughly, for traffic like this. None if even the most confident answers err too often."""
        _, growths = self._growths(max_error)
        return math.ceil(max(growths.min(), _MIN_GROWTH) * self.images) if len(growths) else None

    def share_with(self, images: int, max_error: float) -> float:
        """Roughly the share that so many images like these would prove."""
        counts, growths = self._growths(max_error)
        return float(counts[growths * self.images <= images].max(initial=0) / self.images)

    def _growths(self, max_error: float) -> tuple[Ints, Floats]:
        """Numbers of accepted images, and how many times as many images would prove each."""
        counts = np.arange(1, len(self.errors) + 1)
        rates = (self.errors + 0.5) / counts
        counts, rates = counts[rates < max_error], rates[rates < max_error]
        # The square root of a count of rare errors is about normal, with a deviation of a half.
        gaps = 2 * (math.sqrt(max_error) - np.sqrt(rates))
        accepted = ((ndtri(_POWER) - ndtri(_RISK)) / gaps) ** 2
        return counts, accepted / counts

    def _checkpoints(self, max_error: float) -> tuple[Ints, Ints]:
        """Numbers of accepted images, and the most errors that pass the exact binomial test there.

        They are the first at which one more error is allowed, and the whole set. A walk would
        gain little by stopping in between, and would risk its end there.
        """
        # A threshold cannot part images of the same confidence.
        counts = np.flatnonzero(np.diff(self.confidence, append=-1)) + 1
        low, high = np.full(len(counts), -1), counts.copy()
        while (high - low > 1).any():
            middle = (low + high + 1) // 2
            passes = bdtr(middle, counts, max_error) <= _RISK
            low, high = np.where(passes, middle, low), np.where(passes, high, middle)
        kept = np.diff(low, prepend=-1) > 0
        kept[-1:] = low[-1:] >= 0
        return counts[kept], low[kept]


def images_for_promise(max_error: float, false_flag_rate: float) -> int:
    """With no error at all among them, and with the flagged ones left out."""
    unflagged = math.ceil(math.log(_RISK) / math.log1p(-max_error))
    return math.ceil(unflagged / (1 - false_flag_rate))


def rank_offsets(reference: Reference, scores: Floats, predicted: Ints, labels: Ints) -> Floats:
    """For each predicted class, what to take off the guard's ranks so that no class mix moves them.

    A hard class has more than its share of errors, which rank high in whichever class they land.
    """
    test, classes = ChangeTest(reference), len(reference.class_groups)
    excess = np.array(list(map(test.excess, predicted.tolist(), scores.tolist())))
    weights = np.bincount(labels)[labels] ** -0.5
    confusion = csr_array((weights, (labels, predicted)), (classes, classes))
    return lsqr(confusion, np.bincount(labels, weights * excess, classes), _OFFSET_RIDGE**0.5)[0]
