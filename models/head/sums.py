"""What a fit adds up over its images, in float64 and in memory that does not grow with them.

The curvature becomes a posterior (laplace.py), and the features' moments the flag's Gaussians.
"""

from typing import Protocol, Self

import numpy as np

from ..base.backbone import Floats, Ints, LastLayer
from ..base.choices import Damping, Structure
from ..base.errors import SettingsError
from .flag import Gaussians
from .laplace import (
    DiagPosterior,
    FactoredKronPosterior,
    FullPosterior,
    KronPosterior,
    Posterior,
    eigendecompose,
    with_constant,
)

# `full` stores and reads parameters² numbers for each batch: 18 MB here, and 400 MB at the limit.
_AUTO_FULL_PARAMETERS = 2_100
_MAX_FULL_PARAMETERS = 10_000

# A Gaussian's further directions share one variance. A full matrix would be read from memory
# for every batch, and its small eigenvalues are mostly noise.
_MAX_DIRECTIONS = 128
# A class's mean starts from a guess that counts as this many images.
_GUESS_IMAGES = 5


class CurvatureSum(Protocol):
    """The H of one structure, over the batches so far."""

    def add(self, features: Floats, probabilities: Floats) -> None:
        """`probabilities` has a column a logit: softmax, or the sigmoid of a single logit."""

    def merge(self, other: Self) -> None:
        """Add what `other` has summed."""

    def posterior(self) -> Posterior: ...


def choose_structure(wanted: Structure | None, damping: Damping, layer: LastLayer) -> Structure:
    """Check `wanted` against the layer's size, or for None take the best one that is cheap."""
    parameters = layer.weight.size + (0 if layer.bias is None else layer.bias.size)
    if damping == "factored" and wanted not in (None, "kron"):
        raise SettingsError(
            f"Factored damping applies to Kronecker factors, not to --structure {wanted}. "
            "Use --structure kron, or leave out `damping` and the --like bundle that has it."
        )
    if wanted == "full" and parameters > _MAX_FULL_PARAMETERS:
        raise SettingsError(
            f"--structure full on {parameters:,} weights needs a {8 * parameters**2 / 1e9:,.1f} GB "
            f"matrix; its limit is {_MAX_FULL_PARAMETERS:,} weights. Use --structure kron."
        )
    if wanted is not None:
        return wanted
    # With more classes, Kronecker factors allow a far wider prior at the same validation NLL.
    is_small = layer.class_count == 2 and parameters <= _AUTO_FULL_PARAMETERS
    return "full" if is_small and damping == "exact" else "kron"


def curvature_sum(structure: Structure, damping: Damping, layer: LastLayer) -> CurvatureSum:
    logits, features = layer.weight.shape
    has_bias = layer.bias is not None
    if structure == "kron":
        return _KronSum(logits, features, has_bias, factored=damping == "factored")
    return {
        "full": _FullSum,
        "diag": _DiagSum,
        "isotropic": _IsotropicSum,
        "feature-covariance": _FeatureCovarianceSum,
    }[structure](logits, features, has_bias)


class _FullSum:
    def __init__(self, logits: int, features: int, has_bias: bool) -> None:
        self._has_bias = has_bias
        width = features + has_bias
        self._hessian = np.zeros((logits, width, logits, width))

    def add(self, features: Floats, probabilities: Floats) -> None:
        inputs = with_constant(features.astype(np.float64), self._has_bias)
        weighted = probabilities[:, :, None] * inputs[:, None, :]
        flat = weighted.reshape(len(inputs), -1)
        self._hessian -= (flat.T @ flat).reshape(self._hessian.shape)
        for logit in range(len(self._hessian)):
            self._hessian[logit, :, logit, :] += weighted[:, logit].T @ inputs

    def merge(self, other: Self) -> None:
        self._hessian += other._hessian

    def posterior(self) -> FullPosterior:
        logits, width = self._hessian.shape[:2]
        values, vectors = eigendecompose(self._hessian.reshape(logits * width, -1))
        return FullPosterior(
            has_bias=self._has_bias,
            eigenvalues=values,
            eigenvectors=np.ascontiguousarray(vectors.reshape(logits, width, -1).swapaxes(0, 1)),
        )


class _KronSum:
    def __init__(self, logits: int, features: int, has_bias: bool, factored: bool = False) -> None:
        self._has_bias = has_bias
        self._factored = factored
        self._count = 0
        self._classes = np.zeros((logits, logits))
        self._features = np.zeros((features, features))

    def add(self, features: Floats, probabilities: Floats) -> None:
        features = features.astype(np.float64)
        self._count += len(features)
        self._features += features.T @ features
        self._classes += self._class_curvature(probabilities)

    def merge(self, other: Self) -> None:
        self._count += other._count
        self._features += other._features
        self._classes += other._classes

    def posterior(self) -> KronPosterior:
        class_values, class_vectors = eigendecompose(self._classes)
        feature_values, feature_vectors = eigendecompose(self._features / self._count)
        posterior = KronPosterior(
            has_bias=self._has_bias,
            class_values=class_values,
            class_vectors=class_vectors,
            feature_values=feature_values,
            feature_vectors=feature_vectors,
        )
        if not self._factored:
            return posterior
        return FactoredKronPosterior(**vars(posterior), image_count=np.array([self._count], float))

    def _class_curvature(self, probabilities: Floats) -> Floats:
        return np.diag(probabilities.sum(axis=0)) - probabilities.T @ probabilities


class _FeatureCovarianceSum(_KronSum):
    """Precision Σₙ φₙφₙᵀ + τI for each class alike, which is the case B = N·I."""

    def _class_curvature(self, probabilities: Floats) -> Floats:
        return len(probabilities) * np.eye(probabilities.shape[1])


class _DiagSum:
    def __init__(self, logits: int, features: int, has_bias: bool) -> None:
        self._has_bias = has_bias
        self._curvature = np.zeros((logits, features + has_bias))

    def add(self, features: Floats, probabilities: Floats) -> None:
        inputs = with_constant(features.astype(np.float64), self._has_bias)
        self._curvature += (probabilities * (1 - probabilities)).T @ np.square(inputs)

    def merge(self, other: Self) -> None:
        self._curvature += other._curvature

    def posterior(self) -> DiagPosterior:
        return DiagPosterior(has_bias=self._has_bias, curvature=self._curvature)


class _IsotropicSum(_DiagSum):
    def add(self, features: Floats, probabilities: Floats) -> None:
        """The precision is τI whatever the data."""


class GaussianSum:
    """The weighted moments of points in groups, from which the flag's Gaussians are made."""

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
