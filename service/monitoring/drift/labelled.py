"""Corrects the accuracy that is estimated with no labels, by the labels on the random sample.

Labels come late, so they are not of the window's images. They measure how far off the estimate was
on their own images, and that bias is taken to last until the source's images change.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ....models.head.accuracy import Estimate

NEWEST_LABELS = 300
# The share of a difference between two estimates that may be their own error.
_SLOPE_ERROR = 0.5


class Correction(NamedTuple):
    shift: float
    margin: float  # the half-width of the corrected interval
    images: int  # of the window, that it holds for
    labels: int


def correction(
    now: Estimate, then: float, right: Sequence[bool | None], images: int, bursts: Sequence[float]
) -> Correction:
    """`then` is the estimate for the sampled images, and `right` None for those with no label.

    `bursts` is how many images count as one draw: in the sample, and in the window.
    """
    known = [each for each in right if each is not None]
    accuracy, draws = sum(known) / len(known), len(known) / bursts[0]
    smoothed = (accuracy * draws + 2) / (draws + 4)
    spread, bias = smoothed * (1 - smoothed), accuracy - then
    noise = spread / draws + (_SLOPE_ERROR * (now["value"] - then)) ** 2
    # Where the labels refute the estimate's own interval, they say how far off it may be.
    prior = max((_margin(now) / 2) ** 2, bias**2 - noise)
    weight = prior / (prior + noise)
    margin = 2 * math.sqrt(weight * (noise + spread * bursts[1] / images))
    unknown = 1 - len(known) / len(right)
    return Correction(weight * bias, margin + weight * unknown, images, len(known))


def corrected(estimate: Estimate, images: int, corrections: Sequence[Correction]) -> Estimate:
    """Each correction moves its own share of the window's `images`."""
    rest = 1 - sum(each.images for each in corrections) / images
    shift = sum(each.images * each.shift for each in corrections) / images
    margin = sum(each.images * each.margin for each in corrections) / images
    below = margin + rest * (estimate["value"] - estimate["low"])
    above = margin + rest * (estimate["high"] - estimate["value"])
    value = min(max(estimate["value"] + shift, 0.0), 1.0)
    return {"value": value, "low": max(value - below, 0.0), "high": min(value + above, 1.0)}


def _margin(estimate: Estimate) -> float:
    return max(estimate["high"] - estimate["value"], estimate["value"] - estimate["low"])
