"""Shift-aware confidence: the more unusual an image is, the flatter its probabilities become."""

from dataclasses import dataclass

import numpy as np

from .arrays import Floats
from .links import softmax

# Nothing that the weights are fitted on says how much a still greater surprise should count.
_MOST_EXCESS = 50


@dataclass(frozen=True)
class Moderation:
    """The link's divisor is multiplied by exp(Σ weight · log(1 + excess surprise)), so by ≥ 1."""

    weights: Floats  # (signals,), none below 0
    allowances: Floats  # (signals,): up to this surprise, an image keeps its confidence

    def excess(self, surprises: Floats) -> Floats:
        return np.log1p(np.clip(surprises - self.allowances, 0, _MOST_EXCESS))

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
