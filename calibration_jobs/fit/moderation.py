"""Fit the moderation: the best confidence on spoiled copies, within a budget of clean NLL."""

from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize

from ...models.base.arrays import Floats, Ints
from ...models.head.links import softmax
from ...models.head.moderation import Moderation, logarithms

# P-values of 14% and 2%. The first sees a mild shift. Beyond the second there are so few clean
# images that the budget allows a steep rise.
_ALLOWANCES = (2.0, 4.0)
CLEAN_BUDGET = 0.01  # as a share of the NLL without moderation
# Signals overlap, and this spreads the weight among them.
_RIDGE = 0.01
_LARGEST_WEIGHT = 3.0
_TINY = 1e-6


class Answers(NamedTuple):
    """What the unmoderated head says of labelled images."""

    probabilities: Floats
    surprises: Floats  # as `unusualness` gives them
    predicted: Ints
    labels: Ints


def fit_moderation(clean: Answers, spoiled: Answers) -> Moderation:
    count = clean.surprises.shape[1] * len(_ALLOWANCES)
    none = Moderation(np.zeros(count), np.array(_ALLOWANCES))
    loss, cost = ConfidenceLoss(spoiled, none), CleanCost(clean, none)
    scale = loss(none.weights)[0] + _TINY

    def objective(weights: Floats) -> tuple[float, Floats]:
        value, slopes = loss(weights)
        ridge = _RIDGE * float(weights @ weights)
        return value / scale + ridge, slopes / scale + 2 * _RIDGE * weights

    budget = {
        "type": "ineq",
        "fun": lambda weights: 1 - cost(weights)[0] / CLEAN_BUDGET,
        "jac": lambda weights: -cost(weights)[1] / CLEAN_BUDGET,
    }
    best = minimize(
        objective,
        none.weights,
        jac=True,
        method="SLSQP",
        bounds=[(0, _LARGEST_WEIGHT)] * count,
        constraints=budget,
        options={"ftol": 1e-7},
    )
    weights = np.where(best.x > _TINY, best.x, 0)
    while cost(weights)[0] > 1.01 * CLEAN_BUDGET:  # The search may stop outside the budget.
        weights *= 0.9
    return Moderation(weights, none.allowances)


class _Tempered:
    """The unusual images among some answers. The others do not depend on the weights."""

    def __init__(self, answers: Answers, moderation: Moderation) -> None:
        excess = moderation.excess(answers.surprises)
        self._unusual = excess.any(axis=1)
        self._count, self._excess = len(excess), excess[self._unusual]
        self._logs = logarithms(answers.probabilities[self._unusual])

    def _at(self, weights: Floats) -> tuple[Floats, Floats]:
        """The probabilities, and the slopes of their logarithms in the log of the factor."""
        scaled = self._logs * np.exp(-self._excess @ weights)[:, None]
        probabilities = softmax(scaled)
        return probabilities, (probabilities * scaled).sum(axis=1, keepdims=True) - scaled


class ConfidenceLoss(_Tempered):
    """The log loss of the confidence as a forecast that the label is right, and its gradient.

    Under the NLL, a few hopeless copies would decide the fit, by the odds of their true class.
    """

    def __init__(self, answers: Answers, moderation: Moderation) -> None:
        super().__init__(answers, moderation)
        right = answers.predicted == answers.labels
        usual = ~self._unusual
        confidence = answers.probabilities[usual, answers.predicted[usual]]
        self._fixed = -np.log(_forecast(confidence, right[usual])).sum()
        self._right, self._predicted = right[self._unusual], answers.predicted[self._unusual]

    def __call__(self, weights: Floats) -> tuple[float, Floats]:
        confidence, slopes = (
            each[np.arange(len(each)), self._predicted] for each in self._at(weights)
        )
        forecast = _forecast(confidence, self._right)
        slopes *= np.where(self._right, -1, 1) * confidence / forecast
        value = self._fixed - np.log(forecast).sum()
        return float(value / self._count), slopes @ self._excess / self._count


class CleanCost(_Tempered):
    """The relative rise of the NLL on clean images, and its gradient.

    Half of each target is the unmoderated answer. With the labels alone, a few unusual images
    that happen to be wrong would pay for any amount of moderation.
    """

    def __init__(self, answers: Answers, moderation: Moderation) -> None:
        super().__init__(answers, moderation)
        rows = np.arange(self._count)
        self._total = _TINY - logarithms(answers.probabilities[rows, answers.labels]).sum()
        self._targets = answers.probabilities[self._unusual] / 2
        self._targets[np.arange(len(self._targets)), answers.labels[self._unusual]] += 0.5
        self._start = logarithms(self._at(np.zeros(self._excess.shape[1]))[0])

    def __call__(self, weights: Floats) -> tuple[float, Floats]:
        probabilities, slopes = self._at(weights)
        rise = np.vdot(self._targets, self._start - logarithms(probabilities))
        gradient = -(self._targets * slopes).sum(axis=1) @ self._excess
        return float(rise / self._total), gradient / self._total


def _forecast(confidence: Floats, right: np.ndarray) -> Floats:
    return np.where(right, confidence, 1 - confidence) + _TINY
