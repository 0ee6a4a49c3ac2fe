"""The Laplace approximation of the last layer: N(θ_MAP, (H + τI)⁻¹), in three forms of H.

- Full: the exact Hessian, Σₙ (diag pₙ − pₙpₙᵀ) ⊗ φ̃ₙφ̃ₙᵀ.
- Kronecker factors: B ⊗ A for the weights, and B for the bias.
- Diagonal: the exact diagonal of the Hessian, or none at all, which leaves the prior alone.

Each form has a posterior, and a sum that builds it from batches of features.

Kristiadi, Hein and Hennig (2020), Being Bayesian, even just a bit, fixes overconfidence in ReLU
networks. Ritter, Botev and Barber (2018), A scalable Laplace approximation for neural networks.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol, Self

import numpy as np

from ..base.backbone import Floats, LastLayer
from ..base.choices import Damping, Structure
from ..base.errors import SettingsError

_ELEMENTS_AT_ONCE = 4_000_000

# `full` stores and reads parameters² numbers for each batch: 18 MB here, and 400 MB at the limit.
_AUTO_FULL_PARAMETERS = 2_100
_MAX_FULL_PARAMETERS = 10_000


@dataclass(frozen=True, kw_only=True)
class Posterior(ABC):
    """N(θ_MAP, (H + τI)⁻¹), with H factorised once so that another τ costs almost nothing.

    Results have the precision of the stored arrays: float64 in fitting, float32 in serving.
    """

    prior: float = 1.0  # τ
    has_bias: bool

    @abstractmethod
    def variance_terms(self, features: Floats) -> Floats:
        """The part of `shared_variance` that does not depend on τ, as (n, j)."""

    @abstractmethod
    def variance_weights(self) -> Floats:
        """The part of `shared_variance` that does not depend on the input, as (j,)."""

    @abstractmethod
    def logit_variances(self, features: Floats) -> Floats:
        """Var f_c, as (n, logits)."""

    @abstractmethod
    def logit_draws(self, features: Floats, noise: Floats) -> Floats:
        """Standard normal `noise` (draws, logits) as centred draws of f: (n, draws, logits)."""

    @abstractmethod
    def precision_eigenvalues(self) -> Floats:
        """The eigenvalues of H + τI, one for each parameter."""

    @abstractmethod
    def margin_directions(self) -> Floats:
        """For a binary model, how each variance term moves the log-odds' weights and bias."""

    @abstractmethod
    def expected_shapes(self, logits: int, features: int) -> dict[str, tuple[int, ...]]:
        """The name and shape of each array field, for a last layer of that size."""

    def margin_covariance(self) -> Floats:
        """For a binary model, the covariance of the weights (and bias) that give its log-odds."""
        directions = self.margin_directions().astype(np.float64)
        return (directions * self.variance_weights()) @ directions.T

    def shared_variance(self, features: Floats, terms: Floats | None = None) -> Floats:
        """The mean over class pairs of Var(fᵢ − fⱼ), or Var f for a single logit.

        `terms` are the `variance_terms` of the fit's posterior, where they are known already.
        """
        return (self.variance_terms(features) if terms is None else terms) @ self._variance_weights

    @cached_property
    def _variance_weights(self) -> Floats:
        return self.variance_weights()


class CurvatureSum(Protocol):
    """Adds up curvature over batches in float64, in memory that does not grow with the data."""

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


def posterior_type(structure: Structure, damping: Damping) -> type[Posterior]:
    if structure == "full":
        return FullPosterior
    if structure in ("diag", "isotropic"):
        return DiagPosterior
    return FactoredKronPosterior if damping == "factored" else KronPosterior


@dataclass(frozen=True, kw_only=True)
class FullPosterior(Posterior):
    # Kept in place of Σ. Shifting all logits alike has variance 1/τ, which in float32 would
    # drown the small variances of logit differences; a sum of squares keeps them.
    eigenvalues: Floats  # (parameters,)
    eigenvectors: Floats  # (d + has_bias, logits, parameters)

    def variance_terms(self, features: Floats) -> Floats:
        return np.concatenate(
            [_mean_squared_difference(shifts, axis=1) for shifts in self._shifts(features)]
        )

    def variance_weights(self) -> Floats:
        return 1 / self.precision_eigenvalues()

    def logit_variances(self, features: Floats) -> Floats:
        weights = self.variance_weights()
        return np.concatenate([np.square(shifts) @ weights for shifts in self._shifts(features)])

    def logit_draws(self, features: Floats, noise: Floats) -> Floats:
        draws = []
        for shifts in self._shifts(features):
            scaled = shifts.astype(np.float64) * np.sqrt(self.variance_weights())
            values, vectors = eigendecompose(scaled @ scaled.mT)
            # The symmetric root is unique, so a draw does not jump when an eigenvector flips.
            draws.append(noise @ ((vectors * np.sqrt(values)[:, None, :]) @ vectors.mT))
        return np.concatenate(draws)

    def precision_eigenvalues(self) -> Floats:
        return self.eigenvalues + self.prior

    def margin_directions(self) -> Floats:
        return margin_of(self.eigenvectors.swapaxes(0, 1))

    def expected_shapes(self, logits: int, features: int) -> dict[str, tuple[int, ...]]:
        width = features + self.has_bias
        return {"eigenvalues": (width * logits,), "eigenvectors": (width, logits, width * logits)}

    def _shifts(self, features: Floats) -> Iterator[Floats]:
        """How far each eigenvector moves each logit: (rows, logits, parameters), in pieces."""
        width, logits, parameters = self.eigenvectors.shape
        flat = self.eigenvectors.reshape(width, -1)
        inputs = with_constant(features, self.has_bias)
        step = max(1, _ELEMENTS_AT_ONCE // flat.shape[1])
        for start in range(0, len(inputs), step):
            yield (inputs[start : start + step] @ flat).reshape(-1, logits, parameters)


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


@dataclass(frozen=True, kw_only=True)
class KronPosterior(Posterior):
    class_values: Floats  # λ, of B
    class_vectors: Floats
    feature_values: Floats  # μ, of A
    feature_vectors: Floats

    def variance_terms(self, features: Floats) -> Floats:
        return with_constant(np.square(features @ self.feature_vectors), self.has_bias)

    def variance_weights(self) -> Floats:
        return _mean_squared_difference(self.class_vectors, axis=0) @ (1 / self._precisions())

    def logit_variances(self, features: Floats) -> Floats:
        return (self.variance_terms(features) @ self._variances.T) @ self._squared_class_vectors.T

    def logit_draws(self, features: Floats, noise: Floats) -> Floats:
        deviations = np.sqrt(self.variance_terms(features) @ self._variances.T)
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


@dataclass(frozen=True, kw_only=True)
class DiagPosterior(Posterior):
    curvature: Floats  # (logits, d + has_bias)

    def variance_terms(self, features: Floats) -> Floats:
        return np.square(with_constant(features, self.has_bias))

    def variance_weights(self) -> Floats:
        logits_in_pair = min(len(self.curvature), 2)
        return logits_in_pair * self._variances.mean(axis=0)

    def logit_variances(self, features: Floats) -> Floats:
        return self.variance_terms(features) @ self._variances.T

    def logit_draws(self, features: Floats, noise: Floats) -> Floats:
        return np.sqrt(self.logit_variances(features))[:, None, :] * noise

    def precision_eigenvalues(self) -> Floats:
        return self.curvature.ravel() + self.prior

    def margin_directions(self) -> Floats:
        return np.eye(self.curvature.shape[1])

    def expected_shapes(self, logits: int, features: int) -> dict[str, tuple[int, ...]]:
        return {"curvature": (logits, features + self.has_bias)}

    @cached_property
    def _variances(self) -> Floats:
        return 1 / (self.curvature + self.prior)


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


def margin_of(per_logit: Floats) -> Floats:
    """The log-odds of a binary model, from an array whose first axis is its one or two logits."""
    return per_logit[0] if len(per_logit) == 1 else per_logit[1] - per_logit[0]


def eigendecompose(matrix: Floats) -> tuple[Floats, Floats]:
    """Eigenvalues and eigenvectors of a matrix that only rounding can make indefinite."""
    values, vectors = np.linalg.eigh(matrix)
    return np.maximum(values, 0), vectors


def with_constant(features: Floats, has_bias: bool) -> Floats:
    """φ̃ = [φ, 1], which makes the bias one more weight."""
    if not has_bias:
        return features
    return np.concatenate([features, np.ones((len(features), 1), features.dtype)], axis=1)


def _mean_squared_difference(shifts: Floats, axis: int) -> Floats:
    """The mean over class pairs of (shiftᵢ − shiftⱼ)², or the square of a single logit's shift."""
    if shifts.shape[axis] == 1:
        return np.square(shifts).squeeze(axis)
    return 2 * np.var(shifts, axis=axis, ddof=1)
