"""Make a fitted head shift-aware, from its answers on spoiled copies of the validation images.

1. Weigh the flag's signals by how well each tells misread copies from clean images.
2. Fit the moderation: the best confidence on the copies, within a budget of NLL on clean images.
3. Fit the estimate of accuracy without labels.

Calibrating on perturbed images follows Tomani et al. (2021), Post-hoc uncertainty calibration for
domain drift scenarios.
"""

from collections import Counter
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize, nnls

from ...models.base.backbone import Bools, Floats, Ints, select
from ...models.head.accuracy import MOST_CROWDING_CLASSES, AccuracyEstimator, crowding
from ...models.head.flag import Flag, Reference
from ...models.head.head import Head, Scores
from ...models.head.laplace import Moderation, logarithms, softmax, unusualness
from ..base.metrics import auroc
from ..base.rows import LabelledRows, sample_mask
from .spoiled_copies import CopyPlan

# P-values of 14% and 2%. The first sees a mild shift. Beyond the second there are so few clean
# images that the budget allows a steep rise.
_ALLOWANCES = (2.0, 4.0)
_CLEAN_BUDGET = 0.01  # as a share of the NLL without moderation
# Signals overlap, and this spreads the weight among them.
_RIDGE = 0.01
_LARGEST_WEIGHT = 3.0
_TINY = 1e-6

# A weight for each signal is all that is fitted, so more probabilities would only slow it.
_MAX_PROBABILITIES = 4_000_000
_MIN_ROWS = 500
_MIN_ERRORS = 30
# A signal that tells misread copies from clean images this well keeps its whole weight.
_GOOD_AUROC = 0.75
_STRENGTH_STEPS = 3
# If no spoiling lowers the confidence, the slope stays at 1: calibration's own guess.
_PRIOR_WEIGHT = 0.01
# Standard deviations of sampling noise, and of the misses on unseen kinds.
_DEVIATIONS = 2


class Answers(NamedTuple):
    """What the unmoderated head says of labelled images."""

    probabilities: Floats
    surprises: Floats  # as `unusualness` gives them
    predicted: Ints
    labels: Ints


class Guesses(NamedTuple):
    """What the finished head says of labelled images."""

    predicted: Ints
    confidence: Floats
    correct: Bools

    @classmethod
    def of(cls, scores: Scores, labels: Ints) -> "Guesses":
        confidence = scores.probabilities[np.arange(len(labels)), scores.class_index]
        return cls(scores.class_index, confidence, scores.class_index == labels)


def adapt_to_shift(
    head: Head, clean: LabelledRows, spoiled: LabelledRows, surprises: Floats, predicted: Ints
) -> Head:
    """`surprises` and `predicted` are the head's own, for all of `clean`."""
    answers = _answers(head, spoiled)
    misread = answers.surprises[answers.predicted != answers.labels, : surprises.shape[1]]
    flag = _reweighed(head.flag, surprises, predicted, misread)
    return replace(head, flag=flag, moderation=fit_moderation(_answers(head, clean), answers))


def _answers(head: Head, examples: LabelledRows) -> Answers:
    most = max(_MAX_PROBABILITIES // head.layer.class_count, _MIN_ROWS)

    def answers(scores: Scores, labels: Ints) -> Answers:
        surprises = unusualness(scores.ood_surprises, scores.reason_strengths)
        return Answers(scores.probabilities, surprises, scores.class_index, labels)

    return examples.select(sample_mask(len(examples.labels), most)).score(head, answers)


def _reweighed(flag: Flag, surprises: Floats, predicted: Ints, misread: Floats) -> Flag:
    """Which signals work depends on how a network was trained. The others only add noise."""
    if len(misread) < _MIN_ERRORS:
        return flag
    aurocs = np.array([auroc(*pair) for pair in zip(surprises.T, misread.T, strict=True)])
    if aurocs.max() < _GOOD_AUROC:  # Then the copies say little of any signal.
        return flag
    trust = np.clip((aurocs - 0.5) / (_GOOD_AUROC - 0.5), 0, 1)
    fusion = replace(flag.fusion, weights=flag.fusion.weights * trust)
    reference = Reference.of(fusion.scores(surprises), predicted, flag.reference.class_groups)
    return replace(flag, fusion=fusion, reference=reference)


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
        "fun": lambda weights: 1 - cost(weights)[0] / _CLEAN_BUDGET,
        "jac": lambda weights: -cost(weights)[1] / _CLEAN_BUDGET,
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
    while cost(weights)[0] > 1.01 * _CLEAN_BUDGET:  # The search may stop outside the budget.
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
        ordinary = ~self._unusual
        confidence = answers.probabilities[ordinary, answers.predicted[ordinary]]
        self._fixed = -np.log(_forecast(confidence, right[ordinary])).sum()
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


def fit_estimator(
    clean: Guesses, spoiled: Guesses, plan: CopyPlan, class_count: int
) -> AccuracyEstimator:
    """Learn how far accuracy falls when confidence does, and when the predictions crowd.

    Each kind at each third of its strength stands for one stream of shifted traffic.
    """

    def shares(predicted: Ints) -> tuple[float, ...]:
        if class_count > MOST_CROWDING_CLASSES:
            return ()
        return tuple((np.bincount(predicted, minlength=class_count) / len(predicted)).tolist())

    def falls(copies: Bools) -> tuple[float, float, float]:
        """The copies against their own originals, so that easy and hard images cancel."""
        before, after = select(clean, plan.originals[copies]), select(spoiled, copies)
        doubt = float(np.mean(before.confidence**2 - after.confidence**2))
        crowded = crowding(shares(before.predicted), Counter(after.predicted.tolist()), doubt)
        return doubt, crowded, before.correct.mean() - after.correct.mean()

    members = plan.kinds * _STRENGTH_STEPS + (plan.strengths * _STRENGTH_STEPS).astype(int)
    streams = np.unique(members)
    table = np.array([falls(members == stream) for stream in streams])
    signs, accuracy, kinds = table[:, :2], table[:, 2], streams // _STRENGTH_STEPS
    # Traffic will be spoiled in some other way, so judge each kind by a fit that has not seen it.
    unseen = np.array([_slopes(signs[kinds != k], accuracy[kinds != k]) for k in kinds])
    guessed = (unseen * signs).sum(axis=1)
    sizes = np.maximum(abs(guessed), abs(signs[:, 0]))
    spread_slope = np.square(accuracy - guessed).sum() / (sizes.sum() + _PRIOR_WEIGHT)
    count = len(clean.correct)
    smoothed = (clean.correct.sum() + 2) / (count + 4)  # A set with no errors is not certainty.
    slope, crowding_slope = _slopes(signs, accuracy).tolist()
    return AccuracyEstimator(
        accuracy=float(clean.correct.mean()),
        squared_confidence=float(np.mean(clean.confidence**2)),
        slope=slope,
        base_spread=float(_DEVIATIONS**2 * smoothed * (1 - smoothed) / count),
        spread_slope=float(_DEVIATIONS**2 * spread_slope),
        class_shares=shares(clean.predicted),
        crowding_slope=crowding_slope,
    )


def _slopes(signs: Floats, accuracy: Floats) -> Floats:
    """For the fall in confidence and for crowding. Neither is below 0."""
    prior = _PRIOR_WEIGHT**0.5
    return nnls(np.vstack([signs, prior * np.eye(2)]), np.append(accuracy, [prior, 0]))[0]
