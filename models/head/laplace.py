"""The Laplace approximation of the last layer, N(θ_MAP, (H + τI)⁻¹), and its class probabilities.

A `Posterior` has one of three forms of H, which sums.py builds from batches of features:

- Full: the exact Hessian, Σₙ (diag pₙ − pₙpₙᵀ) ⊗ φ̃ₙφ̃ₙᵀ.
- Kronecker factors: B ⊗ A for the weights, and B for the bias.
- Diagonal: the exact diagonal of the Hessian, or none at all, which leaves the prior alone.

`Predictive` adds a link. The default, `shared`, is softmax(f / √(T² + πv/8)), where v is the
variance of a difference of two logits. One divisor serves all classes, so the label cannot change.
`probit` gives each logit its own divisor, and `mc` averages over draws. `Moderation` then raises
the divisor of unusual images.

Kristiadi, Hein and Hennig (2020), Being Bayesian, even just a bit, fixes overconfidence in ReLU
networks. Ritter, Botev and Barber (2018), A scalable Laplace approximation for neural networks.
MacKay (1992), The evidence framework applied to classification networks. Guo, Pleiss, Sun and
Weinberger (2017), On calibration of modern neural networks.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from ..base.backbone import Floats
from ..base.choices import Damping, Link, Structure
from ..images.reasons import SURPRISE_A_STRENGTH

PROBIT_FACTOR = np.pi / 8
_DRAWS = 256  # of the `mc` link
_ELEMENTS_AT_ONCE = 4_000_000  # Bounds the memory that a large batch takes.
# Nothing that moderation is fitted on says how much a still greater surprise should count.
_MAX_EXCESS = 50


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


def posterior_type(structure: Structure, damping: Damping) -> type[Posterior]:
    if structure == "full":
        return FullPosterior
    if structure in ("diag", "isotropic"):
        return DiagPosterior
    return FactoredKronPosterior if damping == "factored" else KronPosterior


@dataclass(frozen=True)
class Predictive:
    """A posterior with the link and the tuned settings that turn it into probabilities."""

    posterior: Posterior
    link: Link = "shared"
    temperature: float = 1.0  # of the `shared` link only
    covariance_scale: float = 1.0
    offsets: Floats | None = None  # (logits,), added to the logits before the link
    draws: Floats | None = None  # (draws, logits); stored, as generators change between releases

    def on(self, posterior: Posterior) -> Self:
        """The same tuning for another posterior."""
        if posterior is self.posterior:
            return self
        return replace(self, posterior=replace(posterior, prior=self.posterior.prior))

    def variance(self, features: Floats, terms: Floats | None = None) -> Floats:
        """v: the posterior variance of the difference between two logits."""
        return self.covariance_scale * self.posterior.shared_variance(features, terms)

    def probabilities(self, features: Floats, logits: Floats, variance: Floats) -> Floats:
        if self.offsets is not None:
            logits = logits + self.offsets
        if self.link == "shared":
            scale = np.sqrt(self.temperature**2 + PROBIT_FACTOR * variance)
            return softmax(logits / scale[:, None])
        if self.link == "probit":
            variances = self.covariance_scale * self.posterior.logit_variances(features)
            return softmax(logits / np.sqrt(1 + PROBIT_FACTOR * variances))
        step = max(1, _ELEMENTS_AT_ONCE // self._noise.size)
        pieces = (slice(start, start + step) for start in range(0, len(logits), step))
        return np.concatenate([self._sampled(features[rows], logits[rows]) for rows in pieces])

    def _sampled(self, features: Floats, logits: Floats) -> Floats:
        shifts = self.posterior.logit_draws(features, self._noise)
        return softmax(logits[:, None, :] + shifts).mean(axis=1)

    @cached_property
    def _noise(self) -> Floats:
        assert self.draws is not None
        return self.draws * self.covariance_scale**0.5


def fixed_draws(logits: int) -> Floats:
    """Noise for the `mc` link. All images share it, so its sampling error never averages out.

    Hence the draws are evenly spread, whitened, and each comes with its mirror image.
    """
    from scipy.special import ndtri  # Serving has no need of its 10 MB.

    rng, count = np.random.default_rng(0), _DRAWS // 2
    sizes = ndtri(0.5 + (np.arange(count) + 0.5) / _DRAWS)
    half = rng.permuted(np.tile(sizes[:, None], logits), axis=0)
    left, _, right = np.linalg.svd(half * rng.choice([-1, 1], half.shape), full_matrices=False)
    half = left @ right * max(count, logits) ** 0.5
    return np.concatenate([half, -half])


@dataclass(frozen=True)
class Moderation:
    """The link's divisor is multiplied by exp(Σ weight · log(1 + excess surprise)), so by ≥ 1."""

    weights: Floats  # (measures × allowances,), none below 0
    allowances: Floats  # each measure counts once for each of these, by how far it passes it

    def excess(self, surprises: Floats) -> Floats:
        passed = (surprises[:, :, None] - self.allowances).reshape(-1, len(self.weights))
        return np.log1p(passed.clip(0, _MAX_EXCESS))

    def apply(self, probabilities: Floats, surprises: Floats) -> Floats:
        factors = np.exp(self.excess(surprises) @ self.weights)
        rows = (factors > 1).nonzero()[0]
        if not len(rows):
            return probabilities
        moderated = probabilities.copy()
        moderated[rows] = softmax(logarithms(probabilities[rows]) / factors[rows, None])
        return moderated


def unusualness(surprises: Floats, reason_strengths: Floats) -> Floats:
    """(n, measures): the flag's signals, then the reasons that pixels show, all as surprises."""
    return np.hstack([surprises, SURPRISE_A_STRENGTH * reason_strengths[:, :-1]])


def class_logits(logits: Floats) -> Floats:
    """One column a class: a single logit f becomes [0, f]. Never for curvature or variance."""
    if logits.shape[-1] > 1:
        return logits
    return np.concatenate([np.zeros_like(logits), logits], axis=-1)


def softmax(logits: Floats) -> Floats:
    """Class probabilities in float64, where small ones do not round to zero."""
    scores = class_logits(logits).astype(np.float64)
    scores -= scores.max(axis=-1, keepdims=True)
    np.exp(scores, out=scores)
    scores /= scores.sum(axis=-1, keepdims=True)
    return scores


def logarithms(probabilities: Floats) -> Floats:
    return np.log(np.maximum(probabilities, 1e-300))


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
