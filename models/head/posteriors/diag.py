"""Independent weights: the exact diagonal of the Hessian, or the prior alone."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from ...base.arrays import Floats
from .base import Posterior, with_constant


@dataclass(frozen=True, kw_only=True)
class DiagPosterior(Posterior):
    curvature: Floats  # (logits, d + has_bias)

    def pair_loads(self, features: Floats) -> Floats:
        return np.square(with_constant(features, self.has_bias))

    def pair_weights(self) -> Floats:
        logits_in_pair = min(len(self.curvature), 2)
        return logits_in_pair * self._variances.mean(axis=0)

    def logit_variances(self, features: Floats) -> Floats:
        return self.pair_loads(features) @ self._variances.T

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


class DiagSum:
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


class IsotropicSum(DiagSum):
    def add(self, features: Floats, probabilities: Floats) -> None:
        """The precision is τI whatever the data."""
