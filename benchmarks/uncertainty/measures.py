"""The yardsticks. None comes from the code that is being measured."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from netcal.metrics import ECE
from scipy.stats import rankdata

from laplace_serve.models.base.backbone import Floats, Ints

_ECE_BINS = 15


class Answers(NamedTuple):
    """What the measures need of one method's probabilities, a row an image."""

    predicted: Ints
    confidence: Floats
    losses: Floats

    @classmethod
    def of(cls, probabilities: Floats, labels: Ints) -> Self:
        at_label = probabilities[np.arange(len(labels)), labels].astype(np.float64)
        losses = -np.log(np.maximum(at_label, 1e-300))
        return cls(probabilities.argmax(axis=1), probabilities.max(axis=1), losses)

    def take(self, rows: Ints) -> "Answers":
        return Answers(*(part[rows] for part in self))

    def ece(self, labels: Ints) -> float:
        correct = (self.predicted == labels).astype(np.int64)
        return float(ECE(bins=_ECE_BINS).measure(self.confidence.astype(np.float64), correct))

    def aurc(self, labels: Ints) -> float:
        """The mean error rate among the 1, 2, … most confident answers. Ties share their errors."""
        ties = rankdata(-self.confidence, "dense") - 1
        errors = (np.bincount(ties, self.predicted != labels) / np.bincount(ties))[np.sort(ties)]
        return float(np.mean(errors.cumsum() / np.arange(1, len(labels) + 1)))


def auroc(usual: Floats, unusual: Floats) -> float:
    """In points out of 100, for a score that is higher on outliers. A tie counts half."""
    ranks = rankdata(np.concatenate([unusual, usual]))[: len(unusual)]
    return float(100 * (ranks.mean() - (len(unusual) + 1) / 2) / len(usual))


class Summary(NamedTuple):
    """A mean over splits, and the range that holds 95% of them.

    Splits share one pool, so the error of their mean shrinks to nothing as splits are added. It
    says when there are enough of them, and not how far another sample of images would differ.
    """

    mean: float
    low: float
    high: float
    standard_error: float

    @classmethod
    def of(cls, values: Sequence[float] | Floats) -> Self:
        low, high = np.quantile(values, [0.025, 0.975])
        error = np.std(values, ddof=1) / np.sqrt(len(values))
        return cls(float(np.mean(values)), float(low), float(high), float(error))

    def text(self, digits: int) -> str:
        return f"{self.mean:.{digits}f} [{self.low:.{digits}f}, {self.high:.{digits}f}]"
