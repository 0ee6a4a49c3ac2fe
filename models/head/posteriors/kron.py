"""Kronecker factors: precision B ⊗ A + τI for the weights, and B + τI for the bias."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from ...base.arrays import Floats
from .base import Posterior, eigendecompose, pair_spread, with_constant


@dataclass(frozen=True, kw_only=True)
class KronPosterior(Posterior):
    class_values: Floats  # λ, of B
    class_vectors: Floats
    feature_values: Floats  # μ, of A
    feature_vectors: Floats

    def pair_loads(self, features: Floats) -> Floats:
        return with_constant(np.square(features @ self.feature_vectors), self.has_bias)

    def pair_weights(self) -> Floats:
        return pair_spread(self.class_vectors, axis=0) @ (1 / self._precisions())

    def logit_variances(self, features: Floats) -> Floats:
        return (self.pair_loads(features) @ self._variances.T) @ self._squared_class_vectors.T

    def logit_draws(self, features: Floats, noise: Floats) -> Floats:
        deviations = np.sqrt(self.pair_loads(features) @ self._variances.T)
        return (deviations[:, None, :] * noise) @ self.class_vectors.T

    def precision_eigenvalues(self) -> Floats:
        return self._precisions().ravel()

    def margin_directions(self) -> Floats:
        width = len(self.feature_values)
        basis = np.eye(width + self.has_bias)
        basis[:width, :width] = self.feature_vectors
        return basis

    def expected_shapes(self, logits: int, features: int) -> dict[str, tuple[int, ...]]:
        return {
            "class_values": (logits,),
            "class_vectors": (logits, logits),
            "feature_values": (features,),
            "feature_vectors": (features, features),
        }

    def _weight_precisions(self) -> Floats:
        return np.outer(self.class_values, self.feature_values) + self.prior

    def _precisions(self) -> Floats:
        """Of each pair of a class and a feature eigenvector, and of the bias in a last column."""
        if not self.has_bias:
            return self._weight_precisions()
        return np.column_stack([self._weight_precisions(), self.class_values + self.prior])

    @cached_property
    def _variances(self) -> Floats:
        return 1 / self._precisions()

    @cached_property
    def _squared_class_vectors(self) -> Floats:
        return np.square(self.class_vectors)


@dataclass(frozen=True, kw_only=True)
class FactoredKronPosterior(KronPosterior):
    """Algorithm 2 of Kristiadi et al.: (√N·B̄ + √τ·I) ⊗ (√N·A + √τ·I), with B̄ = B / N."""

    image_count: Floats  # N, as (1,)

    def expected_shapes(self, logits: int, features: int) -> dict[str, tuple[int, ...]]:
        return super().expected_shapes(logits, features) | {"image_count": (1,)}

    def _weight_precisions(self) -> Floats:
        root_count, root_prior = np.sqrt(self.image_count), self.prior**0.5
        return np.outer(
            self.class_values / root_count + root_prior,
            self.feature_values * root_count + root_prior,
        )


class KronSum:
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


class FeatureCovarianceSum(KronSum):
    """Precision Σₙ φₙφₙᵀ + τI for each class alike, which is the case B = N·I."""

    def _class_curvature(self, probabilities: Floats) -> Floats:
        return len(probabilities) * np.eye(probabilities.shape[1])
