"""Make a fitted head shift-aware, from its answers on the spoiled copies."""

from dataclasses import replace

import numpy as np

from ...models.base.arrays import Floats, Ints
from ...models.head.accuracy import AccuracyEstimator
from ...models.head.head import Head
from ...models.head.moderation import unusualness
from ...models.head.ood.conformal import Reference
from ...models.head.ood.flag import Flag
from ..base.metrics import Outcomes, auroc
from ..base.rows import LabelledRows, concatenate, sample_mask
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
# The interval is meant to hold 90% of the misses on unseen kinds, and 95% of sampling noise.
_MISS_DEVIATIONS, _SAMPLING_DEVIATIONS = 1.645, 2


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
    pieces = []
    for batch, labels, pixels in examples.select(sample_mask(len(examples.labels), most)).batches():
        scores = head.score(batch, pixels)
        surprises = unusualness(scores.ood_surprises, scores.reason_strengths)
        pieces.append(Answers(scores.probabilities, surprises, scores.class_index, labels))
    return concatenate(pieces)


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


def fit_estimator(clean: Outcomes, spoiled: Outcomes, plan: CopyPlan) -> AccuracyEstimator:
    """Learn how far accuracy falls when confidence does.

    Each kind at each third of its strength stands for one stream of shifted traffic.
    """
    steps = (plan.strengths * _STRENGTH_STEPS).astype(int)
    streams, members = np.unique(plan.kinds * _STRENGTH_STEPS + steps, return_inverse=True)
    kinds = streams // _STRENGTH_STEPS

    def falls(before: np.ndarray, after: np.ndarray) -> Floats:
        """Each copy against its own original, so that easy and hard images cancel."""
        differences = before[plan.originals].astype(np.float64) - after
        return np.bincount(members, differences) / np.bincount(members)

    confidence = falls(clean.confidence**2, spoiled.confidence**2)
    accuracy = falls(clean.correct, spoiled.correct)
    # Traffic will be spoiled in some other way, so judge each kind by a line that has not seen it.
    unseen = np.array([_slope(confidence[kinds != k], accuracy[kinds != k]) for k in kinds])
    misses = accuracy - unseen * confidence
    spread_slope = np.square(misses).sum() / (np.abs(unseen * confidence).sum() + _PRIOR_WEIGHT)
    count = len(clean.correct)
    smoothed = (clean.correct.sum() + 2) / (count + 4)  # A set with no errors is not certainty.
    return AccuracyEstimator(
        accuracy=float(clean.correct.mean()),
        squared_confidence=float(np.mean(clean.confidence**2)),
        slope=_slope(confidence, accuracy),
        base_spread=float(_SAMPLING_DEVIATIONS**2 * smoothed * (1 - smoothed) / count),
        spread_slope=float(_MISS_DEVIATIONS**2 * spread_slope),
    )


def _slope(confidence: Floats, accuracy: Floats) -> float:
    slope = (confidence @ accuracy + _PRIOR_WEIGHT) / (confidence @ confidence + _PRIOR_WEIGHT)
    return max(float(slope), 0.0)
