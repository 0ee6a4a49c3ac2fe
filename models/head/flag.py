"""The out-of-distribution flag: a split-conformal test on the sum of several signals.

1. `Tails` puts each signal on one scale, its surprise: −log of the share of held-out images that
   are at least as unusual.
2. `Fusion` sums the surprises into a score.
3. `Reference` ranks that among the held-out scores. The rank is a p-value, and the flag fires
   where it is at most the false-flag rate.

Bates, Candès, Lei, Romano and Sesia (2023), Testing for outliers with conformal p-values.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self, overload

import numpy as np

from ..base.backbone import Bools, Floats, Ints
from ..base.choices import Signal
from .signals import Evidence, Signals

_TAIL_SHARE = 0.05
# Few knots, so that the scale learns little about the very images that are then ranked on it.
_UPPER_SHARES = np.array([0.99, 0.9, 0.75, 0.5, 0.3, 0.2, 0.1, _TAIL_SHARE])
_SURPRISES = -np.log(_UPPER_SHARES)


@dataclass(frozen=True)
class Tails:
    knots: Floats  # (signals, 8): the held-out quantiles at _UPPER_SHARES
    tail_scales: Floats  # (signals,): of the exponential tail past the last knot

    @classmethod
    def of(cls, values: Floats) -> Self:
        knots = np.quantile(values, 1 - _UPPER_SHARES, axis=0).T
        excess = np.maximum(values - knots[:, -1], 0)
        scales = excess.sum(axis=0) / np.maximum((excess > 0).sum(axis=0), 1)
        # With few or tied images the excess says little, and may be zero.
        floor = 0.1 * (knots[:, -1] - knots[:, 0]) / _SURPRISES[-1] + 1e-6
        return cls(knots, np.maximum(scales, floor))

    def expected_shapes(self, signals: int) -> dict[str, tuple[int, ...]]:
        return {"knots": (signals, len(_UPPER_SHARES)), "tail_scales": (signals,)}

    def surprises(self, values: Floats) -> Floats:
        """(n, signals). It keeps growing past the held-out range, so far inputs stay ranked."""
        body = [np.interp(*pair, _SURPRISES) for pair in zip(values.T, self.knots, strict=True)]
        return np.column_stack(body) + np.maximum(values - self.knots[:, -1], 0) / self.tail_scales


@dataclass(frozen=True)
class Fusion:
    weights: Floats  # (signals,)
    allowances: Floats  # (signals,): the surprise that does not count

    def scores(self, surprises: Floats) -> Floats:
        return (np.maximum(surprises - self.allowances, 0) * self.weights).sum(axis=1)


@dataclass(frozen=True)
class Reference:
    """Held-out scores, in groups by predicted class. Most bundles have a single group."""

    scores: Floats  # (n,), sorted within each group
    group_sizes: Ints  # (groups,)
    class_groups: Ints  # (classes,)
    predicted: Ints | None = None  # (n,): each score's class, from bundle format 3 on

    @classmethod
    def of(cls, scores: Floats, predicted: Ints, class_groups: Ints) -> Self:
        groups = class_groups[predicted]
        order = np.lexsort((scores, groups))
        return cls(scores[order], np.bincount(groups), class_groups, predicted[order])

    def by_class(self) -> list[Floats]:
        """Each class's sorted scores. They are empty where the bundle does not tell them apart."""
        if self.predicted is not None:
            counts = np.bincount(self.predicted, minlength=len(self.class_groups))
            order = np.argsort(self.predicted, kind="stable")
            return np.split(self.scores[order], np.cumsum(counts)[:-1])
        is_alone = np.bincount(self.class_groups) == 1
        return [self._by_group[g] if is_alone[g] else self.scores[:0] for g in self.class_groups]

    @property
    def smallest_rate(self) -> float:
        """The lowest false-flag rate at which every class can still be flagged."""
        return 1 / (int(self.group_sizes.min()) + 1)

    def p_values(self, scores: Floats, predicted: Ints) -> Floats:
        """(1 + #{held-out ≥ s}) / (n + 1). Ties count as held-out, so they cannot add flags."""
        groups = self.class_groups[predicted]
        p_values = np.empty(len(scores))
        for group in set(groups.tolist()):
            rows, held_out = groups == group, self._by_group[group]
            at_least = len(held_out) - np.searchsorted(held_out, scores[rows], side="left")
            p_values[rows] = (1 + at_least) / (len(held_out) + 1)
        return p_values

    @cached_property
    def _by_group(self) -> list[Floats]:
        return np.split(self.scores, np.cumsum(self.group_sizes)[:-1])


class FlagScores(NamedTuple):
    score: Floats  # (n,)
    p_value: Floats  # (n,)
    surprises: Floats  # (n, signals): −log of each signal's own p-value


@dataclass(frozen=True)
class Flag:
    names: tuple[Signal, ...]
    signals: Signals
    tails: Tails
    fusion: Fusion
    reference: Reference

    def judge(self, evidence: Evidence, predicted: Ints) -> FlagScores:
        return self.judge_values(self.signals.measure(self.names, evidence), predicted)

    def judge_values(self, values: Floats, predicted: Ints) -> FlagScores:
        surprises = self.tails.surprises(values)
        score = self.fusion.scores(surprises)
        return FlagScores(score, self.reference.p_values(score, predicted), surprises)


@overload
def is_flagged(p_value: float, rate: float) -> bool: ...


@overload
def is_flagged(p_value: Floats, rate: float) -> Bools: ...


def is_flagged(p_value: float | Floats, rate: float) -> bool | Bools:
    """The flag's rule, for one p-value or an array of them."""
    return p_value <= rate


def flagged_ranks(held_out: int, rate: float) -> int:
    """Of the `held_out` + 1 ranks that a new score can take, how many are flagged."""
    return int(is_flagged(np.arange(1, held_out + 2) / (held_out + 1), rate).sum())


def images_needed(rate: float) -> int:
    """The fewest held-out images with which a p-value can be as small as `rate`."""
    count = max(1, math.ceil(1 / rate) - 2)
    while not is_flagged(1 / (count + 1), rate):
        count += 1
    return count


def pool_classes(counts: Ints, minimum: int) -> Ints:
    """A group number for each class, with small classes pooled until each group has `minimum`."""
    pooled = counts < minimum
    for smallest in np.argsort(counts, kind="stable"):
        if pooled.any() and counts[pooled].sum() < minimum:
            pooled[smallest] = True
    return np.unique(np.where(pooled, -1, np.arange(len(counts))), return_inverse=True)[1]
