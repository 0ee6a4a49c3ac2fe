"""What every Gaussian posterior over the last layer offers."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol, Self

import numpy as np

from ...base.arrays import Floats


@dataclass(frozen=True, kw_only=True)
class Posterior(ABC):
    """N(θ_MAP, (H + τI)⁻¹), with H factorised once so that another τ costs almost nothing.

    Results have the precision of the stored arrays: float64 in fitting, float32 in serving.
    """

    prior: float = 1.0  # τ
    has_bias: bool

    @abstractmethod
    def pair_loads(self, features: Floats) -> Floats:
        """The part of `shared_variance` that does not depend on τ, as (n, j)."""

    @abstractmethod
    def pair_weights(self) -> Floats:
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
        """For a binary model, how each of the `pair_loads` moves the log-odds' weights and bias."""

    @abstractmethod
    def expected_shapes(self, logits: int, features: int) -> dict[str, tuple[int, ...]]:
        """The name and shape of each array field, for a last layer of that size."""

    def margin_covariance(self) -> Floats:
        """For a binary model, the covariance of the weights (and bias) that give its log-odds."""
        directions = self.margin_directions().astype(np.float64)
        return (directions * self.pair_weights()) @ directions.T

    def shared_variance(self, features: Floats, loads: Floats | None = None) -> Floats:
        """The mean over class pairs of Var(fᵢ − fⱼ), or Var f for a single logit.

        `loads` are the `pair_loads` of the fit's posterior, where they are known already.
        """
        return (self.pair_loads(features) if loads is None else loads) @ self._pair_weights

    @cached_property
    def _pair_weights(self) -> Floats:
        return self.pair_weights()


class CurvatureSum(Protocol):
    """Adds up curvature over batches in float64, in memory that does not grow with the data."""

    def add(self, features: Floats, probabilities: Floats) -> None:
        """`probabilities` has a column a logit: softmax, or the sigmoid of a single logit."""

    def merge(self, other: Self) -> None:
        """Add what `other` has summed."""

    def posterior(self) -> Posterior: ...


def with_constant(features: Floats, has_bias: bool) -> Floats:
    """φ̃ = [φ, 1], which makes the bias one more weight."""
    if not has_bias:
        return features
    return np.concatenate([features, np.ones((len(features), 1), features.dtype)], axis=1)


def pair_spread(shifts: Floats, axis: int) -> Floats:
    """The mean over class pairs of (shiftᵢ − shiftⱼ)², or the square of a single logit's shift."""
    if shifts.shape[axis] == 1:
        return np.square(shifts).squeeze(axis)
    return 2 * np.var(shifts, axis=axis, ddof=1)


def margin_of(per_logit: Floats) -> Floats:
    """The log-odds of a binary model, from an array whose first axis is its one or two logits."""
    return per_logit[0] if len(per_logit) == 1 else per_logit[1] - per_logit[0]


def eigendecompose(matrix: Floats) -> tuple[Floats, Floats]:
    """Eigenvalues and eigenvectors of a matrix that only rounding can make indefinite."""
    values, vectors = np.linalg.eigh(matrix)
    return np.maximum(values, 0), vectors
