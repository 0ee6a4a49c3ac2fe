"""Make a fitted head shift-aware, from its answers on the spoiled copies."""

from collections import Counter
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.optimize import nnls

from ...models.base.arrays import Bools, Floats, Ints
from ...models.head.accuracy import MOST_CROWDING_CLASSES, AccuracyEstimator, crowding
from ...models.head.head import Head, Scores
from ...models.head.moderation import unusualness
from ...models.head.ood.conformal import Reference
from ...models.head.ood.flag import Flag
from ..base.metrics import auroc
from ..base.rows import LabelledRows, sample_mask, select
from .moderation import Answers, fit_moderation
from .spoiled_copies import CopyPlan

# A weight for each signal is all that is fitted, so more probabilities would only slow it.
_MOST_PROBABILITIES = 4_000_000
_FEWEST_ROWS = 500
_FEWEST_ERRORS = 30
# A signal that tells misread copies from clean images this well keeps its whole weight.
_GOOD_AUROC = 0.75
_STRENGTH_STEPS = 3
# If no spoiling lowers the confidence, the slope stays at 1: calibration's own guess.
_PRIOR_WEIGHT = 0.01
# Standard deviations of sampling noise, and of the misses on unseen kinds.
_DEVIATIONS = 2


def adapt_to_shift(
    head: Head, clean: LabelledRows, spoiled: LabelledRows, surprises: Floats, predicted: Ints
) -> Head:
    """`surprises` and `predicted` are the head's own, for all of `clean`."""
    answers = _answers(head, spoiled)
    misread = answers.surprises[answers.predicted != answers.labels, : surprises.shape[1]]
    flag = _reweighed(head.flag, surprises, predicted, misread)
    return replace(head, flag=flag, moderation=fit_moderation(_answers(head, clean), answers))


def _answers(head: Head, examples: LabelledRows) -> Answers:
    most = max(_MOST_PROBABILITIES // head.layer.class_count, _FEWEST_ROWS)

    def answers(scores: Scores, labels: Ints) -> Answers:
        surprises = unusualness(scores.ood_surprises, scores.reason_strengths)
        return Answers(scores.probabilities, surprises, scores.class_index, labels)

    return examples.select(sample_mask(len(examples.labels), most)).score(head, answers)


def _reweighed(flag: Flag, surprises: Floats, predicted: Ints, misread: Floats) -> Flag:
    """Which signals work depends on how a network was trained. The others only add noise."""
    if len(misread) < _FEWEST_ERRORS:
        return flag
    aurocs = np.array([auroc(*pair) for pair in zip(surprises.T, misread.T, strict=True)])
    if aurocs.max() < _GOOD_AUROC:  # Then the copies say little of any signal.
        return flag
    trust = np.clip((aurocs - 0.5) / (_GOOD_AUROC - 0.5), 0, 1)
    fusion = replace(flag.fusion, weights=flag.fusion.weights * trust)
    reference = Reference.of(fusion.scores(surprises), predicted, flag.reference.class_groups)
    return replace(flag, fusion=fusion, reference=reference)


class Guesses(NamedTuple):
    """What the finished head says of labelled images."""

    predicted: Ints
    confidence: Floats
    correct: Bools

    @classmethod
    def of(cls, scores: Scores, labels: Ints) -> "Guesses":
        confidence = scores.probabilities[np.arange(len(labels)), scores.class_index]
        return cls(scores.class_index, confidence, scores.class_index == labels)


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
