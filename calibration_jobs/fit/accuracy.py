"""Learn from the spoiled copies how far accuracy falls when confidence does."""

import numpy as np

from ...models.base.arrays import Floats
from ...models.head.accuracy import AccuracyEstimator
from ..base.metrics import Outcomes
from .spoiled_copies import Plan

_STRENGTH_STEPS = 3
# If no spoiling lowers the confidence, the slope stays at 1: calibration's own guess.
_PRIOR_WEIGHT = 0.01
# The interval is meant to hold 90% of the misses on unseen kinds, and 95% of sampling noise.
_MISS_DEVIATIONS, _SAMPLING_DEVIATIONS = 1.645, 2


def fit_estimator(clean: Outcomes, spoiled: Outcomes, plan: Plan) -> AccuracyEstimator:
    """Each kind at each third of its strength stands for one stream of shifted traffic."""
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
