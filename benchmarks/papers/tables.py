"""The cells and notes of our tables."""

from collections.abc import Container, Iterable, Sequence
from pathlib import Path

import numpy as np


def over_seeds(values: Sequence[float], digits: int) -> str:
    """The mean, with the standard deviation if there are several."""
    if not values:
        return "diverged"
    deviation = f" ± {np.std(values, ddof=1):.{digits}f}" if len(values) > 1 else ""
    return f"{np.mean(values):.{digits}f}{deviation}"


def beside(ours: str, paper: object | None) -> str:
    return ours if paper is None else f"{ours} ({paper})"


def diverged(runs: Iterable[Path], finished: Container[Path]) -> list[str]:
    return [f"{run.name} diverged, and is left out." for run in runs if run not in finished]
