"""Measures of calibration and of the flag, from a few numbers an image.

The ECE has 15 equal bins, as in Guo et al. (2017), On calibration of modern neural networks.
"""

from collections import Counter
from typing import NamedTuple, Self

import numpy as np
from scipy.special import betaincinv

from ...models.base.backbone import Bools, Floats, Ints
from ...models.bundle.manifest import Quality
from ...models.comparison import ece_terms
from ...models.head.accuracy import AccuracyEstimator, Estimate
from ...models.head.flag import flagged_ranks
from ...models.head.laplace import logarithms

_NOISE_DRAWS = 20


class Outcomes(NamedTuple):
    """How one method's probabilities fared on each labelled image."""

    correct: Bools
    confidence: Floats  # the probability of the predicted label
    true_probability: Floats
    brier: Floats  # summed over the classes

    @classmethod
    def of(cls, probabilities: Floats, predicted: Ints, labels: Ints) -> Self:
        rows = np.arange(len(labels))
        true_probability = probabilities[rows, labels]
        brier = np.square(probabilities).sum(axis=1) - 2 * true_probability + 1
        return cls(predicted == labels, probabilities[rows, predicted], true_probability, brier)

    def nll(self) -> float:
        return abs(float(logarithms(self.true_probability).mean()))

    def ece(self) -> float:
        """The gap between confidence and accuracy, averaged over equally wide confidence bins."""
        return abs(float(ece_terms(self.confidence, self.correct).mean()))

    def chance_ece(self) -> float:
        """The ECE that confidences which are exactly right would show on so few images."""
        rng = np.random.default_rng(0)
        draws = (rng.random(len(self.correct)) < self.confidence for _ in range(_NOISE_DRAWS))
        return float(np.mean([self._replace(correct=correct).ece() for correct in draws]))

    def quality(self) -> Quality:
        return Quality(
            accuracy=float(self.correct.mean()),
            nll=self.nll(),
            ece=self.ece(),
            mean_confidence=float(self.confidence.mean()),
        )


def share_interval(count: int, total: int) -> tuple[float, float]:
    """Exact (Clopper–Pearson), at 95%."""
    low = float(betaincinv(count, total - count + 1, 0.025)) if count else 0.0
    high = float(betaincinv(count + 1, total - count, 0.975)) if count < total else 1.0
    return low, high


def auroc(inliers: Floats, outliers: Floats) -> float:
    """The chance that an outlier scores above an inlier. A tie counts half."""
    ordered = np.sort(inliers)
    ranks = ordered.searchsorted(outliers, "left") + ordered.searchsorted(outliers, "right")
    return float(ranks.mean() / (2 * len(inliers)))


def false_flag_interval(held_out: int, rate: float) -> tuple[float, float]:
    """The central 95% of the Beta law that the real rate follows over draws of the held-out set."""
    rank = flagged_ranks(held_out, rate)
    low, high = betaincinv(rank, held_out + 1 - rank, [0.025, 0.975])
    return float(low), float(high)


def chance_margin(chance: float) -> float:
    """An accuracy that beats `chance` by less than this counts as near chance."""
    return 0.2 * min(2 * chance + 0.1, 1 - chance)


def estimate_accuracy(
    estimator: AccuracyEstimator | None,
    confidence: Floats | list[float],
    predicted: Ints | list[int],
) -> Estimate | None:
    """What the server would estimate from these answers. It reads no label."""
    squares, counts = float(np.square(confidence).sum()), Counter(map(int, predicted))
    return estimator and estimator.estimate(len(confidence), squares, counts)
