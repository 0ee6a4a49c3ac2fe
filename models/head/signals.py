"""The flag's signals: measures that grow as an image gets more unusual.

`_BatchSignals` has a method for each. The Mahalanobis distances use a covariance of low rank plus
a constant, so that their cost stays small beside the network's.

Lee, Lee, Lee and Shin (2018), A simple unified framework for detecting out-of-distribution samples
and adversarial attacks. Ren et al. (2021), A simple fix to Mahalanobis distance for improving
near-OOD detection. Liu and Qin (2024), Fast decision boundary based out-of-distribution detector.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from ..base.backbone import Activations, Floats, Ints, LastLayer
from ..base.choices import Signal
from .links import class_logits
from .posteriors import eigendecompose

# The directions past these share one variance. A full matrix would be read from memory for
# every batch, and its small eigenvalues are mostly noise.
_MAX_DIRECTIONS = 128
# A class's mean starts from a guess that counts as this many images.
_GUESS_IMAGES = 5

_TINY = 1e-20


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


@dataclass(frozen=True)
class Signals:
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


class GaussianSum:
    """Weighted moments in float64, in memory that does not grow with the data."""

    def __init__(self, groups: int, width: int) -> None:
        self._counts = np.zeros(groups)
        self._weights = np.zeros(groups)
        self._sums = np.zeros((groups, width))
        self._squares = np.zeros((width, width))

    def add(self, points: Floats, groups: Ints, weights: Floats) -> None:
        self._counts += np.bincount(groups, minlength=len(self._counts))
        self._weights += np.bincount(groups, weights, len(self._weights))
        np.add.at(self._sums, groups, points * weights[:, None])
        rooted = points * np.sqrt(weights)[:, None]
        self._squares += rooted.T @ rooted

    def merge(self, other: Self) -> None:
        self._counts += other._counts
        self._weights += other._weights
        self._sums += other._sums
        self._squares += other._squares

    def pooled(self) -> Gaussians:
        """One Gaussian, for coordinates that are on different scales."""
        mean = self._sums.sum(axis=0) / self._weights.sum()
        covariance = self._squares / self._weights.sum() - np.outer(mean, mean)
        spreads = np.sqrt(np.maximum(np.diag(covariance), 0))
        spreads += 0.1 * spreads.mean() + 1e-3 * np.abs(mean).mean() + 1e-12
        scale, directions = self._whitening(covariance / np.outer(spreads, spreads))
        return Gaussians(mean[None], scale / spreads, directions)

    def by_class(self, axes: Floats) -> Gaussians:
        """One Gaussian a class, with a shared covariance.

        Training leaves a class's mean near the line from the centre along its row of unit `axes`.
        That guess makes do for a class with one image or none.
        """
        shares = self._weights / self._weights.sum()
        seen = self._sums / np.maximum(self._weights, 1e-300)[:, None]
        centre = shares @ seen
        reach = shares @ ((seen - centre) * axes).sum(axis=1)
        trust = (self._counts / (self._counts + _GUESS_IMAGES))[:, None]
        means = trust * seen + (1 - trust) * (centre + reach * axes)
        misses = seen - means
        within = self._squares / self._weights.sum() - (seen.T * shares) @ seen
        scale, directions = self._whitening(within + (misses.T * shares) @ misses)
        return Gaussians(means, np.full(len(centre), scale), directions)

    def _whitening(self, covariance: Floats) -> tuple[float, Floats]:
        values, vectors = eigendecompose(covariance)
        # Fewer images than coordinates leave directions that only seem to have no variance.
        ridge = 0.05 + 0.5 * min(len(values) / self._counts.sum(), 1)
        values += ridge * values.mean() + 1e-9
        rest = max(len(values) - _MAX_DIRECTIONS, 1)
        variance = values[:rest].mean()
        lengths = np.sqrt(np.maximum(1 - variance / values[rest:], 0))
        return variance**-0.5, vectors[:, rest:] * lengths


def unit_length(points: Floats) -> Floats:
    return points / (np.linalg.norm(points, axis=1, keepdims=True) + _TINY)
