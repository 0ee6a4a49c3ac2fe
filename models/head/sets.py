"""Conformal prediction sets: the label, and every class that is probable enough."""

import math

import numpy as np

from ..base.arrays import Bools, Floats, Ints

# Above any probability: the label alone already gives the coverage.
_LABEL_ONLY = 2.0
_ROUNDING = 1e-6


def set_thresholds(
    true_probabilities: Floats, truth: Ints, predicted: Ints, class_groups: Ints, coverage: float
) -> Floats:
    """For each class, the probability that it needs, from held-out images of its group."""
    needed = np.where(predicted == truth, _LABEL_ONLY, true_probabilities)
    groups = class_groups[truth]
    by_group = [_quantile(needed[groups == g], coverage) for g in range(class_groups.max() + 1)]
    return np.array(by_group)[class_groups]


def members(probabilities: Floats, predicted: Ints, thresholds: Floats) -> Bools:
    inside = probabilities >= thresholds
    inside[np.arange(len(inside)), predicted] = True
    return inside


def widened(inside: Bools, before: Floats, after: Floats, coverage: float) -> Bools:
    """Where moderation took probability out of a set, add the next classes to bring it back.

    Sets only grow, so the coverage still holds. They aim at a mass of `coverage` at most, and a
    class joins only if that brings its set nearer to the aim.
    """
    wanted = np.minimum((before * inside).sum(axis=1), coverage)
    missing = wanted - (after * inside).sum(axis=1)
    inside = inside.copy()
    for row in (missing > _ROUNDING).nonzero()[0].tolist():
        others = np.sort(after[row, ~inside[row]])[::-1]
        if count := int((others.cumsum() - others / 2).searchsorted(missing[row])):
            inside[row] |= after[row] >= others[count - 1]
    return inside


def _quantile(needed: Floats, coverage: float) -> float:
    rank = math.ceil((len(needed) + 1) * coverage - 1e-9)
    return 0.0 if rank > len(needed) else float(np.sort(needed)[len(needed) - rank])
