"""The old and the new version on the same images, by cross-fitting.

Each image is judged by a calibration on the other folds, so the version that is written can use
all of them. It has more images than any that is judged, so the figures err on the bad side.
"""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...models.base.arrays import Bools, Floats, Ints
from ...models.bundle.manifest import FitSettings
from ...models.head.head import Head
from ...models.head.ood.conformal import is_flagged
from ..base.metrics import Outcomes
from ..base.progress import log
from ..base.rows import LabelledRows, concatenate
from ..fit.calibration import calibrate
from ..fit.settings import greatest_need
from ..fit.spoiled_copies import Spoiled
from ..fit.statistics import FitSetStatistics

FOLDS = 5


@dataclass(frozen=True)
class Figures:
    """How one version fares on labelled images."""

    accuracy: float
    mean_confidence: float
    ece: float
    chance_ece: float  # what exactly right confidences would show on so few images
    nll: float
    flagged: float
    coverage: float
    set_size: float
    accepted: float
    accepted_error: float | None  # None if no image is accepted


class Answers(NamedTuple):
    """A row an image. The first fields are those of `Outcomes`."""

    correct: Bools
    confidence: Floats
    true_probability: Floats
    brier: Floats
    flagged: Bools
    covered: Bools
    set_size: Ints
    accepted: Bools

    def figures(self) -> Figures:
        outcomes = Outcomes(self.correct, self.confidence, self.true_probability, self.brier)
        wrong = ~self.correct[self.accepted]
        return Figures(
            **outcomes.quality().model_dump(),
            chance_ece=outcomes.chance_ece(),
            flagged=float(self.flagged.mean()),
            coverage=float(self.covered.mean()),
            set_size=float(self.set_size.mean()),
            accepted=float(self.accepted.mean()),
            accepted_error=float(wrong.mean()) if len(wrong) else None,
        )


def answers_of(head: Head, examples: LabelledRows, false_flag_rate: float) -> Answers:
    pieces = []
    for batch, labels, pixels in examples.batches():
        scores = head.score(batch, pixels)
        pieces.append(
            Answers(
                *Outcomes.of(scores.probabilities, scores.class_index, labels),
                flagged=is_flagged(scores.ood_p_value, false_flag_rate),
                covered=scores.in_set[np.arange(len(labels)), labels],
                set_size=scores.in_set.sum(axis=1),
                accepted=scores.accepted,
            )
        )
    return concatenate(pieces)


def draw_folds(pixels: Floats, groups: Sequence[str] | None) -> Ints:
    """A fold for each image. A group stays together, and so do repeats of a picture with none."""
    _, pictures = np.unique(pixels, axis=0, return_inverse=True)
    numbers: dict[str | int, int] = {}
    pairs = zip(groups or [""] * len(pictures), pictures.tolist(), strict=True)
    units = [numbers.setdefault(group or picture, len(numbers)) for group, picture in pairs]
    return np.random.default_rng(0).permutation(len(numbers))[units] % FOLDS


def cross_fit(
    statistics: FitSetStatistics,
    examples: LabelledRows,
    spoiled: Spoiled | None,
    settings: FitSettings,
    folds: Ints,
) -> Answers | None:
    """Answers in the order of the folds. None if a fold leaves too few images to calibrate on."""
    if len(folds) - np.bincount(folds).max() < greatest_need(settings)[1]:
        return None
    pieces, numbers = [], np.unique(folds)
    for done, fold in enumerate(numbers, 1):
        log.info("Comparing on held-out images: fold %d of %d", done, len(numbers))
        kept = folds != fold
        rows, labels, pixels = examples.select(kept)
        copies = None if spoiled is None else spoiled.of_originals(kept)
        with _quiet():
            head = calibrate(statistics, rows, labels, settings, pixels, copies).head
        pieces.append(answers_of(head, examples.select(~kept), settings.false_flag_rate))
    return concatenate(pieces)


@contextmanager
def _quiet() -> Iterator[None]:
    """A fold would repeat the tuning's notes, with numbers that are not the new version's."""

    def drop(_: logging.LogRecord) -> bool:
        return False

    log.addFilter(drop)
    try:
        yield
    finally:
        log.removeFilter(drop)
