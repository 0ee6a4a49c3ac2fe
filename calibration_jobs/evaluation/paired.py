"""The difference between two bundles on the same images, and its standard error.

Each figure is written as a mean of one term an image, so that one paired test serves them all.
"""

import math
from typing import NamedTuple

import numpy as np

from ...models.base.arrays import Bools, Floats, Ints
from ..base.metrics import Outcomes, confidence_bins


class Difference(NamedTuple):
    old: float
    new: float
    error: float  # the standard error of new − old, were the bundles alike
    one_image: float  # the most that a single image adds to new − old
    images: int


def of_means(old: Bools | Ints | Floats, new: Bools | Ints | Floats) -> Difference:
    """For shares this gives McNemar's test, and `one_image` is its continuity correction."""
    terms = np.subtract(new, old, dtype=np.float64) / len(old)
    # Not centred: three images that all changed one way must not look like certainty.
    error = float(np.linalg.norm(terms))
    return Difference(
        float(old.mean()), float(new.mean()), error, float(abs(terms).max()), len(old)
    )


def of_nll(old: Outcomes, new: Outcomes) -> Difference:
    return of_means(*(-np.log(np.maximum(each.true_probability, 1e-300)) for each in (old, new)))


def of_ece(old: Outcomes, new: Outcomes) -> Difference:
    return of_means(_ece_terms(old), _ece_terms(new))


def of_error_rates(wrong: tuple[Bools, Bools], accepted: tuple[Bools, Bools]) -> Difference:
    """Errors among accepted images, old and new. Each bundle accepts its own, and at least one."""
    pairs = list(zip(wrong, accepted, strict=True))
    old, new = (float(errors[kept].mean()) for errors, kept in pairs)
    terms = (kept * (errors - (old + new) / 2) / kept.mean() for errors, kept in pairs)
    return of_means(*terms)._replace(old=old, new=new)


def of_auroc(usual: tuple[Floats, Floats], unusual: tuple[Floats, Floats]) -> Difference:
    """From the old and new scores of each side, as in DeLong's test: both sides are samples."""
    outside = of_means(*map(_share_below, unusual, usual))
    inside = of_means(*map(_share_below, usual, unusual))
    return outside._replace(error=math.hypot(outside.error, inside.error))


def _ece_terms(outcomes: Outcomes) -> Floats:
    bins, gaps = confidence_bins(outcomes.confidence), outcomes.confidence - outcomes.correct
    return gaps * np.sign(np.bincount(bins, gaps))[bins]


def _share_below(scores: Floats, others: Floats) -> Floats:
    ordered = np.sort(others)
    below, not_above = ordered.searchsorted(scores, "left"), ordered.searchsorted(scores, "right")
    return (below + not_above) / (2 * len(others))
