"""Mahalanobis distances, at a cost that stays small beside the network's."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from ...base.arrays import Floats, Ints
from ..posteriors.base import eigendecompose

# The directions past these share one variance. A full matrix would be read from memory for
# every batch, and its small eigenvalues are mostly noise.
_MOST_DIRECTIONS = 128
# A class's mean starts from a guess that counts as this many images.
_GUESS_IMAGES = 5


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
        rest = max(len(values) - _MOST_DIRECTIONS, 1)
        variance = values[:rest].mean()
        lengths = np.sqrt(np.maximum(1 - variance / values[rest:], 0))
        return variance**-0.5, vectors[:, rest:] * lengths
