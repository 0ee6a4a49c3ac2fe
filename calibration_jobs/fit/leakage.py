"""Warn if the validation images look like training images. This needs both sets."""

from collections.abc import Iterator
from functools import partial
from typing import Self

import numpy as np
from scipy.special import bdtrc

from ...models.base.arrays import Activations, Floats, Ints
from ...models.base.backbone import LastLayer
from ...models.head.head import Head, decide
from ..base.rows import Rows, sample_mask
from .calibration import ValidationResults

_COPY_SAMPLE = 256
_TRAINING_HARM = (
    "Calibrated on those, the confidence is too high and the flag fires too often on new images. "
    "Give --val images that the network has never seen."
)


def training_image_warnings(
    head: Head, fit: Rows, fit_labels: Ints, validation: Rows, held_out: ValidationResults
) -> Iterator[str]:
    copies = _share_of_copies(fit, validation)
    if copies > 0.02:
        yield (
            f"The validation images look like training images: about {copies:.0%} of them are "
            f"also in --data, or nearly so. {_TRAINING_HARM}"
        )
    elif _as_easy_as_training(head, fit, fit_labels, held_out):
        yield (
            "The validation images look like training images: the network gets "
            f"{held_out.after.correct.mean():.1%} of them right, and finds them no harder than "
            f"--data. {_TRAINING_HARM}"
        )


def _as_easy_as_training(
    head: Head, fit: Rows, fit_labels: Ints, held_out: ValidationResults
) -> bool:
    count, errors = len(held_out.labels), int((~held_out.after.correct).sum())
    known = fit_labels >= 0
    # Few errors prove little where one class is most of the set: at 98:2, guessing makes 2%.
    at_stake = min(count, 2 * int(count - np.bincount(held_out.labels).max()))
    if errors > 0.02 * at_stake or not known.any():
        return errors <= 0.005 * at_stake
    guesses = fit.accumulate(
        "Counting the errors on --data", partial(_Guesses, head.layer, head.decision_threshold)
    )
    fit_errors = (np.concatenate(guesses.pieces) != fit_labels)[known]
    return bool(bdtrc(errors - 1, count, (fit_errors.sum() + 1) / (len(fit_errors) + 2)) > 0.01)


def _share_of_copies(fit: Rows, validation: Rows) -> float:
    """Of a validation sample, the share far nearer to a fit image than neighbours usually are."""
    sample = np.hstack(validation.select(sample_mask(len(validation), _COPY_SAMPLE)).load())
    found = fit.accumulate("Looking for validation images in --data", partial(_Nearest, sample))
    among_sample = _squared_distances(found.sample, found.sample)
    np.fill_diagonal(among_sample, np.inf)
    spacing = among_sample.min(axis=1)
    # In a tight class, such as handwritten ones, different images lie close too.
    return float(np.mean(found.distances <= 0.2**2 * np.minimum(spacing, np.median(spacing))))


class _Guesses:
    """The network's label for each row."""

    def __init__(self, layer: LastLayer, threshold: float | None) -> None:
        self._layer, self._threshold = layer, threshold
        self.pieces: list[Ints] = []

    def add(self, batch: Activations) -> None:
        self.pieces.append(decide(self._layer.logits(batch.features), self._threshold))

    def merge(self, other: Self) -> None:
        self.pieces += other.pieces


class _Nearest:
    """The squared distance from each point of a sample to its nearest row, in standard units."""

    def __init__(self, sample: Floats) -> None:
        spread = sample.std(axis=0)
        self._centre, self._spread = sample.mean(axis=0), spread + 0.1 * spread.mean() + 1e-12
        self.sample = (sample - self._centre) / self._spread
        self.distances = np.full(len(sample), np.inf)

    def add(self, batch: Activations) -> None:
        rows = (np.hstack(batch) - self._centre) / self._spread
        nearest = _squared_distances(self.sample, rows).min(axis=1)
        self.distances = np.minimum(self.distances, nearest)

    def merge(self, other: Self) -> None:
        self.distances = np.minimum(self.distances, other.distances)


def _squared_distances(first: Floats, second: Floats) -> Floats:
    norms = np.square(first).sum(axis=1)[:, None] + np.square(second).sum(axis=1)
    return np.maximum(norms - 2 * first @ second.T, 0)
