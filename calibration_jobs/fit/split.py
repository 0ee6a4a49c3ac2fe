"""Get a fit set and a validation set: hold one out of --data, or keep --val apart from it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ...models.base.arrays import Bools, Ints
from ...models.base.errors import DataError
from ...models.bundle.manifest import FitSettings
from ..base.progress import log
from ..base.rows import LabelledRows, Rows
from ..data import Dataset
from .features import DatasetFeatures
from .settings import check_validation_size, greatest_need

_SHARE = 0.3
_MOST_IMAGES = 10_000

_SPLIT_WARNING = (
    "There was no --val, so {count} images of --data were held out. If the network was trained on "
    "them, the confidence is too high and the flag fires too often on new images. Give --val "
    "images that it has never seen."
)


@dataclass(frozen=True)
class Split:
    fit: Rows
    fit_labels: Ints  # -1 where unknown
    validation: LabelledRows
    positions: Ints  # of the validation images, in the last data set
    warnings: tuple[str, ...]


def extract_split(
    extract: Callable[[Dataset], DatasetFeatures],
    datasets: list[Dataset],
    labels: list[Ints],
    settings: FitSettings,
) -> Split:
    """`datasets` and `labels` are those of --data and, if it was given, of --val."""
    if not (labels[-1] >= 0).any():
        raise DataError(
            f"{datasets[-1].path} has no labels, and calibration needs some. Give --val as class "
            "folders, a CSV with a label column, an .npz with `labels` or, in Python, items "
            'that are (image, label) or have the key "label".'
        )
    # Validation first: it is the smaller set, so its problems show early.
    last = extract(datasets[-1])
    last_labels = labels[-1][last.indices]
    known = last_labels >= 0
    if len(datasets) == 1:
        groups = datasets[0].groups and [datasets[0].groups[int(i)] for i in last.indices]
        held = hold_out(known, groups, greatest_need(settings)[1])
        warning = _SPLIT_WARNING.format(count=held.sum())
        fit_rows, kept = last.rows.select(~held), held & known
        validation = last.examples(last_labels, kept)
        return Split(fit_rows, last_labels[~held], validation, last.indices[kept], (warning,))
    if not known.all():
        log.warning("Left out %d validation image(s) with no label", (~known).sum())
    check_validation_size(int(known.sum()), settings)
    first = extract(datasets[0])
    validation = last.examples(last_labels, known)
    return Split(first.rows, labels[0][first.indices], validation, last.indices[known], ())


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
    wanted = max(min(_SHARE * labelled.sum(), _MOST_IMAGES), least)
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
