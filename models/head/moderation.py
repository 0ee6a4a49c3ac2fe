"""Shift-aware confidence: the more unusual an image is, the flatter its probabilities become."""

from dataclasses import dataclass

import numpy as np

from ..base.arrays import Floats
from .links import softmax
from .ood.reasons import SURPRISE_A_STRENGTH

# Nothing that the weights are fitted on says how much a still greater surprise should count.
_MOST_EXCESS = 50


def unusualness(surprises: Floats, reason_strengths: Floats) -> Floats:
    """(n, measures): the flag's signals, then the reasons that pixels show, all as surprises."""
    return np.hstack([surprises, SURPRISE_A_STRENGTH * reason_strengths[:, :-1]])


@dataclass(frozen=True)
class Moderation:
    """The link's divisor is multiplied by exp(Σ weight · log(1 + excess surprise)), so by ≥ 1."""

    weights: Floats  # (measures × allowances,), none below 0
    allowances: Floats  # each measure counts once for each of these, by how far it passes it

    def excess(self, surprises: Floats) -> Floats:
        passed = (surprises[:, :, None] - self.allowances).reshape(-1, len(self.weights))
        return np.log1p(passed.clip(0, _MOST_EXCESS))

    def apply(self, probabilities: Floats, surprises: Floats) -> Floats:
        factors = np.exp(self.excess(surprises) @ self.weights)
        rows = (factors > 1).nonzero()[0]
        if not len(rows):
            return probabilities
        moderated = probabilities.copy()
        moderated[rows] = softmax(logarithms(probabilities[rows]) / factors[rows, None])
        return moderated


def logarithms(probabilities: Floats) -> Floats:
    return np.log(np.maximum(probabilities, 1e-300))
