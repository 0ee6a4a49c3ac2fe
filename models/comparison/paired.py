"""The difference between two versions on the same images, and its standard error.

Each figure is written as a mean of one term an image, so that one paired test serves them all.
"""

import math
from typing import NamedTuple

import numpy as np

from ..base.arrays import Bools, Floats, Ints

ECE_BINS = 15


class Difference(NamedTuple):
    old: float
    new: float
    error: float  # the standard error of new − old, were the versions alike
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


def of_counts(old: int, new: int, differing: int, images: int) -> Difference:
    """`of_means` for shares, from the hits of each and the images on which only one has a hit."""
    one_image = bool(differing) / images
    return Difference(old / images, new / images, math.sqrt(differing) / images, one_image, images)


def of_nll(old: Floats, new: Floats) -> Difference:
    """From the probabilities of the true classes."""
    return of_means(*(-np.log(np.maximum(each, 1e-300)) for each in (old, new)))


def of_ece(confidence: tuple[Floats, Floats], correct: tuple[Bools, Bools]) -> Difference:
    return of_means(*map(ece_terms, confidence, correct))


def of_error_rates(wrong: tuple[Bools, Bools], accepted: tuple[Bools, Bools]) -> Difference:
    """Errors among accepted images, old and new. Each version accepts its own, and at least one."""
    pairs = list(zip(wrong, accepted, strict=True))
    old, new = (float(errors[kept].mean()) for errors, kept in pairs)
    terms = (kept * (errors - (old + new) / 2) / kept.mean() for errors, kept in pairs)
    return of_means(*terms)._replace(old=old, new=new)


def of_auroc(usual: tuple[Floats, Floats], unusual: tuple[Floats, Floats]) -> Difference:
    """From the old and new scores of each side, as in DeLong's test: both sides are samples."""
    outside = of_means(*map(_share_below, unusual, usual))
    inside = of_means(*map(_share_below, usual, unusual))
    return outside._replace(error=math.hypot(outside.error, inside.error))


def confidence_bins(confidence: Floats) -> Ints:
    return np.clip(np.ceil(confidence * ECE_BINS).astype(np.int64) - 1, 0, ECE_BINS - 1)


def ece_terms(confidence: Floats, correct: Bools) -> Floats:
    """Their mean is the gap between confidence and accuracy, over equally wide bins."""
    bins, gaps = confidence_bins(confidence), confidence - correct
    return gaps * np.sign(np.bincount(bins, gaps))[bins]


def _share_below(scores: Floats, others: Floats) -> Floats:
    ordered = np.sort(others)
    below, not_above = ordered.searchsorted(scores, "left"), ordered.searchsorted(scores, "right")
    return (below + not_above) / (2 * len(others))
