"""Accept or review: which answers may be used without a person looking at them."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from ..base.arrays import Bools, Floats
from ..base.errors import BundleError
from .ood.conformal import is_flagged

# The threshold where no promise can be made. No confidence reaches it.
NEVER = 2.0


@dataclass(frozen=True)
class Acceptance:
    threshold: float
    false_flag_rate: float

    def accepts(self, confidence: Floats, p_values: Floats) -> Bools:
        return (confidence >= self.threshold) & ~is_flagged(p_values, self.false_flag_rate)


@dataclass(frozen=True)
class Budgets:
    """What each of a few values of --max-error gives on the validation set."""

    errors: Floats
    thresholds: Floats
    shares: Floats  # of the images that are accepted

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray]) -> Self | None:
        if (table := arrays.get("budgets")) is None:
            return None
        if table.ndim != 2 or len(table) != 3:
            raise BundleError(f"its array budgets has shape {table.shape}, not 3 rows")
        return cls(*table)

    def to_arrays(self) -> dict[str, np.ndarray]:
        return {"budgets": np.array([self.errors, self.thresholds, self.shares])}
