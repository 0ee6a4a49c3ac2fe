"""Mahalanobis distance to the nearest of some Gaussians that share a covariance."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..arrays import Floats, Ints
from ..posteriors.base import eigendecompose


@dataclass(frozen=True)
class Gaussians:
    centre: Floats  # (d,)
    whitener: Floats  # (d, d)
    means: Floats  # (groups, d), centred and whitened

    def distances(self, points: Floats) -> Floats:
        whitened = (points - self.centre) @ self.whitener
        nearest = np.argmax(whitened @ self.means.T - self._half_norms, axis=1)
        return np.linalg.norm(whitened - self.means[nearest], axis=1)

    def expected_shapes(self, width: int) -> dict[str, tuple[int, ...]]:
        return {"centre": (width,), "whitener": (width, width), "means": (len(self.means), width)}

    @cached_property
    def _half_norms(self) -> Floats:
        return np.square(self.means).sum(axis=1) / 2


class GaussianSum:
    """Weighted moments in float64, in memory that does not grow with the data."""

    def __init__(self, groups: int, width: int) -> None:
        self._count = 0
        self._weights = np.zeros(groups)
        self._sums = np.zeros((groups, width))
        self._squares = np.zeros((width, width))

    def add(self, points: Floats, groups: Ints, weights: Floats) -> None:
        self._count += len(points)
        self._weights += np.bincount(groups, weights, len(self._weights))
        np.add.at(self._sums, groups, points * weights[:, None])
        rooted = points * np.sqrt(weights)[:, None]
        self._squares += rooted.T @ rooted

    def gaussians(self) -> Gaussians:
        seen = self._weights > 0
        shares = self._weights[seen] / self._weights.sum()
        means = self._sums[seen] / self._weights[seen, None]
        centre = shares @ means
        within = self._squares / self._weights.sum() - (means.T * shares) @ means
        values, vectors = eigendecompose(within)
        # Fewer images than features leave directions that seem to have no variance.
        shrinkage = len(values) / (len(values) + 10 * (self._count - len(means)) + 1)
        floor = shrinkage * values.mean() + 1e-9 * np.trace(self._squares) / self._weights.sum()
        whitener = vectors / np.sqrt((1 - shrinkage) * values + floor + 1e-30)
        return Gaussians(centre, whitener, (means - centre) @ whitener)
