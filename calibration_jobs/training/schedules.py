"""The learning rate over a run, as a share of its peak."""

import math
from collections.abc import Callable

from ...models.base.choices import Schedule

# Each takes the share of the steps after warm-up that are done.
_CURVES: dict[Schedule, Callable[[float], float]] = {
    "none": lambda _: 1.0,
    "piecewise": lambda done: 0.1 ** sum(done >= drop for drop in (0.5, 0.75, 0.95)),
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "exponential-fast": lambda done: 1e-3**done,
    "exponential-slow": lambda done: 1e-2**done,
    "linear": lambda done: 1 - done,
}


def rate_share(schedule: Schedule, step: int, steps: int, warmup_steps: int) -> float:
    """For the step with this index, counted from 0."""
    if step < warmup_steps:
        return (step + 1) / warmup_steps
    return _CURVES[schedule]((step - warmup_steps) / (steps - warmup_steps))
