"""The out-of-distribution flag: a split-conformal test on the sum of several signals.

1. `Signals` measures them. Each grows as an image gets more unusual. The Mahalanobis distances use
   a covariance of low rank plus a constant, so that their cost stays small beside the network's.
2. `Tails` puts each on one scale, its surprise: −log of the share of held-out images that are at
   least as unusual.
3. `Fusion` sums the surprises into a score.
4. `Reference` ranks that among the held-out scores. The rank is a p-value, and the flag fires
   where it is at most the false-flag rate.

`Flag`, after those four, takes a batch through them.

Bates, Candès, Lei, Romano and Sesia (2023), Testing for outliers with conformal p-values. Lee, Lee,
Lee and Shin (2018), A simple unified framework for detecting out-of-distribution samples and
adversarial attacks. Ren et al. (2021), A simple fix to Mahalanobis distance for improving near-OOD
detection. Liu and Qin (2024), Fast decision boundary based out-of-distribution detector.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self, overload

import numpy as np

from ..base.backbone import Activations, Bools, Floats, Ints, LastLayer
from ..base.choices import Signal
from .laplace import class_logits

_TAIL_SHARE = 0.05
# Few knots, so that the scale learns little about the very images that are then ranked on it.
_UPPER_SHARES = np.array([0.99, 0.9, 0.75, 0.5, 0.3, 0.2, 0.1, _TAIL_SHARE])
_SURPRISES = -np.log(_UPPER_SHARES)

_TINY = 1e-20


@dataclass(frozen=True)
class Gaussians:
    """With z = (x − mean) · scales, the squared distance is ‖z‖² − ‖z · directions‖²."""

    means: Floats  # (groups, d)
    scales: Floats  # (d,)
    directions: Floats  # (d, r)

    def project(self, points: Floats) -> Floats:
        """The one large product. It is the same whatever the `means`, so heads can share it."""
        return (points * self.scales) @ self.directions

    @cached_property
    def _projected_means(self) -> Floats:
        return self.project(self.means)

    def distances(
        self, points: Floats, groups: Ints | int = 0, projected: Floats | None = None
    ) -> Floats:
        scaled = (points - self.means[groups]) * self.scales
        if projected is None:
            turned = scaled @ self.directions
        else:
            turned = projected - self._projected_means[groups]
        along = np.square(turned).sum(axis=1, dtype=np.float64)
        return np.sqrt(np.maximum(np.square(scaled).sum(axis=1, dtype=np.float64) - along, 0))

    def expected_shapes(self, groups: int, width: int) -> dict[str, tuple[int, ...]]:
        directions = (width, self.directions.shape[-1])
        return {"means": (groups, width), "scales": (width,), "directions": directions}


class Projections(NamedTuple):
    """`Gaussians.project` of n images, for each of those of `Signals`."""

    features: Floats | None = None
    stages: Floats | None = None
    background: Floats | None = None

    def select(self, rows: Ints) -> "Projections":
        return Projections(*(None if each is None else each[rows] for each in self))


class Evidence(NamedTuple):
    """What is known about n images before the flag is computed."""

    activations: Activations
    logits: Floats
    variance: Floats
    probabilities: Floats  # before moderation, which reads the signals
    reason_strengths: Floats | None = None
    projections: Projections = Projections()  # where they are known already


@dataclass(frozen=True)
class Signals:
    """What the signals need from the fit. Their formulas are in `_BatchSignals`."""

    layer: LastLayer
    mean_features: Floats
    features: Gaussians | None  # of unit-length features, one a class
    stages: Gaussians | None
    background: Gaussians | None = None  # of unit-length features, whatever their class

    def measure(self, names: Sequence[Signal], evidence: Evidence) -> Floats:
        """(n, len(names)), in float64."""
        batch = _BatchSignals(self, evidence)
        return np.column_stack([getattr(batch, name)() for name in names]).astype(np.float64)

    def project(self, activations: Activations) -> Projections:
        points = unit_length(activations.features)
        return Projections(
            self.features and self.features.project(points),
            self.stages and self.stages.project(activations.stages[:, :-1]),
            self.background and self.background.project(points),
        )

    @cached_property
    def inverse_weight_gaps(self) -> Floats:
        """1 / ‖wᵢ − wⱼ‖, and 0 where two rows are the same."""
        weight = class_logits(self.layer.weight.T.astype(np.float64)).T
        norms = np.square(weight).sum(axis=1)
        squared = norms[:, None] + norms - 2 * weight @ weight.T
        squared[squared <= 1e-12 * norms.max()] = np.inf
        return (1 / np.sqrt(squared)).astype(np.float32)


class _BatchSignals:
    """One batch, with a method for each signal."""

    def __init__(self, fitted: Signals, evidence: Evidence) -> None:
        self._fitted, self._evidence = fitted, evidence
        self._features, self._stages = evidence.activations
        self._logits, self._projected = class_logits(evidence.logits), evidence.projections
        # No cached_property: in Python 3.11 its lock would make all threads take turns.
        self._class_distances: Floats | None = None
        self._unit_features = unit_length(self._features)
        self._lead = self._logits.max(axis=1) - self._logits.mean(axis=1)

    def confidence(self) -> Floats:
        """The paper's score, as log-odds so that confidences near 1 do not tie."""
        ranked = np.partition(self._evidence.probabilities, -1, axis=1)
        return np.log(ranked[:, :-1].sum(axis=1) + 1e-300) - np.log(ranked[:, -1])

    def logit(self) -> Floats:
        """The top logit's lead over the mean of all."""
        return -self._lead

    def snr(self) -> Floats:
        """That lead in posterior standard deviations, which no scaling of the input can raise."""
        return self.logit() / np.sqrt(self._evidence.variance + _TINY)

    def boundary(self) -> Floats:
        """fDBD: the mean distance to the decision boundaries, over that to the mean feature."""
        logits = self._logits
        gaps = logits.max(axis=1, keepdims=True) - logits
        distances = (gaps * self._fitted.inverse_weight_gaps[logits.argmax(axis=1)]).sum(axis=1)
        radius = np.linalg.norm(self._features - self._fitted.mean_features, axis=1)
        return -distances / (logits.shape[1] - 1) / (radius + _TINY)

    def mahalanobis(self) -> Floats:
        assert self._fitted.features is not None
        if self._class_distances is None:
            points, nearest = self._unit_features, self._logits.argmax(axis=1)
            self._class_distances = self._fitted.features.distances(
                points, nearest, self._projected.features
            )
        return self._class_distances

    def relative_mahalanobis(self) -> Floats:
        """That distance over the one to all features: what no class explains in particular."""
        assert self._fitted.background is not None
        overall = self._fitted.background.distances(
            self._unit_features, 0, self._projected.background
        )
        return self.mahalanobis() / (overall + _TINY)

    def pixels(self) -> Floats:
        """How far exposure, contrast, sharpness, noise or colour are from their usual range."""
        assert self._evidence.reason_strengths is not None
        return self._evidence.reason_strengths.max(axis=1)

    def stages(self) -> Floats:
        assert self._fitted.stages is not None
        return self._fitted.stages.distances(self._stages[:, :-1], 0, self._projected.stages)

    def peak(self) -> Floats:
        """A known object excites some spot of the last feature maps; other pictures do less."""
        return -self._stages[:, -1]


def unit_length(points: Floats) -> Floats:
    return points / (np.linalg.norm(points, axis=1, keepdims=True) + _TINY)


@dataclass(frozen=True)
class Tails:
    """From each signal's value to its surprise."""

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
    """From the surprises to one score."""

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
