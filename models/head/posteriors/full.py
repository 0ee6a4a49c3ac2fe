"""The exact Hessian of the last layer: Σₙ (diag pₙ − pₙpₙᵀ) ⊗ φ̃ₙφ̃ₙᵀ."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from ...base.arrays import Floats
from .base import Posterior, eigendecompose, margin_of, pair_spread, with_constant

_ELEMENTS_AT_ONCE = 4_000_000


@dataclass(frozen=True, kw_only=True)
class FullPosterior(Posterior):
    # Kept in place of Σ. Shifting all logits alike has variance 1/τ, which in float32 would
    # drown the small variances of logit differences; a sum of squares keeps them.
    eigenvalues: Floats  # (parameters,)
    eigenvectors: Floats  # (d + has_bias, logits, parameters)

    def pair_loads(self, features: Floats) -> Floats:
        return np.concatenate([pair_spread(shifts, axis=1) for shifts in self._shifts(features)])

    def pair_weights(self) -> Floats:
        return 1 / self.precision_eigenvalues()

    def logit_variances(self, features: Floats) -> Floats:
        weights = self.pair_weights()
        return np.concatenate([np.square(shifts) @ weights for shifts in self._shifts(features)])

    def logit_draws(self, features: Floats, noise: Floats) -> Floats:
        draws = []
        for shifts in self._shifts(features):
            scaled = shifts.astype(np.float64) * np.sqrt(self.pair_weights())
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


class FullSum:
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
