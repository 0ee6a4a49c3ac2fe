"""Signals on one scale: −log of the share of held-out images that are at least as unusual."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from ...base.arrays import Floats

_TAIL_SHARE = 0.05
# Few knots, so that the scale learns little about the very images that are then ranked on it.
_UPPER_SHARES = np.array([0.99, 0.9, 0.75, 0.5, 0.3, 0.2, 0.1, _TAIL_SHARE])
_SURPRISES = -np.log(_UPPER_SHARES)


@dataclass(frozen=True)
class Tails:
    knots: Floats  # (signals, 8): the held-out quantiles at _UPPER_SHARES
    tail_scales: Floats  # (signals,): of the exponential tail past the last knot

    @classmethod
    def of(cls, values: Floats) -> Self:
        knots = np.quantile(values, 1 - _UPPER_SHARES, axis=0).T
        excess = np.maximum(values - knots[:, -1], 0)
        scales = excess.sum(axis=0) / np.maximum((excess > 0).sum(axis=0), 1)
        # With few or tied images the excess says little, and may be zero.
        floor = 0.1 * (knots[:, -1] - knots[:, 0]) / _SURPRISES[-1] + 1e-6
        return cls(knots, np.maximum(scales, floor))

    def expected_shapes(self, signals: int) -> dict[str, tuple[int, ...]]:
        return {"knots": (signals, len(_UPPER_SHARES)), "tail_scales": (signals,)}

    def surprises(self, values: Floats) -> Floats:
        """(n, signals). It keeps growing past the held-out range, so far inputs stay ranked."""
        body = [np.interp(*pair, _SURPRISES) for pair in zip(values.T, self.knots, strict=True)]
        return np.column_stack(body) + np.maximum(values - self.knots[:, -1], 0) / self.tail_scales
