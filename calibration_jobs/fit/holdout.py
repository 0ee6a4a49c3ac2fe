"""Take a validation set out of the fit data, or keep a given one apart from it."""

from collections.abc import Sequence

import numpy as np

from ...models.base.arrays import Bools
from ...models.base.errors import DataError
from ..data import Dataset

SHARE = 0.3
_MOST_IMAGES = 10_000

SPLIT_WARNING = (
    "There was no --val, so {count} images of --data were held out. If the network was trained on "
    "them, the confidence is too high and the flag fires too often on new images. Give --val "
    "images that it has never seen."
)


def hold_out(labelled: Bools, groups: Sequence[str] | None, least: int) -> Bools:
    """A seeded random share of the labelled images, in whole groups where there are groups."""
    count = len(labelled)
    if groups is None:
        units = np.arange(count)
    else:
        numbers: dict[str | int, int] = {}
        # An image with no group stands alone.
        units = np.array([numbers.setdefault(g or i, len(numbers)) for i, g in enumerate(groups)])
    sizes = np.bincount(units, labelled)
    order = np.random.default_rng(0).permutation(np.flatnonzero(sizes))
    wanted = max(min(SHARE * labelled.sum(), _MOST_IMAGES), least)
    held = np.isin(units, order[: np.searchsorted(np.cumsum(sizes[order]), wanted) + 1])
    if held.sum() > 0.8 * count or (held & labelled).sum() < least:
        in_groups = "" if groups is None else f" in {len(sizes)} group(s), which are never split"
        raise DataError(
            f"--data has {labelled.sum()} labelled images{in_groups}: too few to hold out the "
            f"{least} that validation needs and still fit. Give --val, or at least {2 * least} "
            "labelled images" + ("." if groups is None else " in more groups.")
        )
    return held


def check_groups_apart(fit: Dataset, validation: Dataset) -> None:
    shared = sorted(set(fit.groups or ()) & set(validation.groups or ()) - {""})
    if shared:
        raise DataError(
            f"{len(shared)} group(s), such as {shared[0]!r}, are in both {fit.path} and "
            f"{validation.path}, which makes validation look easier than new images. Keep each "
            "group in one file. `fit` can also split all images as --data, with no --val."
        )
