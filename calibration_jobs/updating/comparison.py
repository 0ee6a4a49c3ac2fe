"""The old and the new version on the same images, by cross-fitting.

Each image is judged by a calibration on the other folds, so the version that is written can use
all of them. It has more images than any that is judged, so the figures err on the bad side.
Near copies of an image share its fold, since they would give its answer away.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from ...models.base.backbone import Activations, Bools, Floats, Ints, concatenate, select
from ...models.base.errors import ImageError
from ...models.bundle.manifest import FitSettings
from ...models.comparison import ece_terms
from ...models.head.flag import is_flagged
from ...models.head.head import NEVER, Head, Scores
from ...models.head.update import Trial
from ...models.images.preprocessing import Preprocessing
from ..base.metrics import Outcomes, share_interval
from ..base.progress import log, progress
from ..base.rows import LabelledRows, squared_distances
from ..data.dataset import Dataset, Item
from ..fitting.settings import greatest_need

FOLDS = 5
# The mean excess of the guard's ranks from which the images count as changed.
_CHANGED = 0.1
# Squared distances, against that between two images of a class. A frame that has moved by two
# pixels in 128 is within the first, and one that differs by noise alone within the second.
_NEAR, _SAME_SCENE = 0.1, 0.003
_ROWS_AT_ONCE = 512
_THUMBNAIL = 16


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
    intervals: dict[str, tuple[float, float]] = field(repr=False)  # at 95%, by the fields' names


class Answers(NamedTuple):
    """A row an image. The first fields are those of `Outcomes`."""

    correct: Bools
    confidence: Floats
    true_probability: Floats
    brier: Floats
    labels: Ints
    predicted: Ints
    ood_score: Floats
    flagged: Bools
    covered: Bools
    set_size: Ints
    accepted: Bools

    def as_held_out(self, crossed: "Answers | None", head: Head) -> "Answers":
        """With the first rows from `cross_fit`, and with the decisions of the finished `head`.

        A threshold that is proven on fewer images would accept far fewer than this one does.
        """
        threshold = head.acceptance.threshold if head.acceptance else NEVER
        accepted = ~self.flagged & (self.confidence >= threshold)
        rest = select(self, slice(len(crossed.labels) if crossed else 0, None))
        return concatenate([crossed, rest] if crossed else [rest])._replace(accepted=accepted)

    def usual(self) -> "Answers":
        """Less the images of no class, of which the flag and the sets promise nothing."""
        return select(self, self.labels >= 0)

    def figures(self) -> Figures:
        usual = self.usual()
        shares = {"accuracy": self.correct, "flagged": usual.flagged, "coverage": usual.covered}
        shares |= {"accepted": self.accepted, "accepted_error": ~self.correct[self.accepted]}
        # A head gives no probability at all to a class that it lacks.
        possible = self.true_probability[self.true_probability > 0]
        means = {
            "mean_confidence": self.confidence,
            "ece": ece_terms(self.confidence, self.correct),
            "nll": np.abs(np.log(possible if len(possible) else [1e-300])),
            "set_size": self.set_size,
        }
        values: dict[str, Any] = {
            name: float(x.mean()) if len(x) else None for name, x in (shares | means).items()
        }
        intervals = {name: share_interval(int(x.sum()), len(x)) for name, x in shares.items()}
        intervals |= {name: _mean_interval(x) for name, x in means.items()}
        return Figures(**values, chance_ece=Outcomes(*self[:4]).chance_ece(), intervals=intervals)


def find_copies(
    activations: Activations,
    labels: Ints,
    pictures: Floats | None = None,
    groups: Sequence[str] | None = None,
) -> Ints:
    """For each image, the first that is a near copy of it or is in its group."""
    seen = _scaled(np.hstack(activations), labels)
    looks = None if pictures is None else _scaled(pictures, labels)
    originals, named = np.arange(len(labels)), {}
    for start in range(0, len(labels), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        distances = squared_distances(seen[rows], seen)
        is_near = distances < _NEAR
        if looks is not None:
            in_pixels = squared_distances(looks[rows], looks)
            is_near = (distances + in_pixels < _NEAR) | (in_pixels < _SAME_SCENE)
        for row, near in enumerate(is_near, start):
            # Only a first image gathers others, or a chain of near ones would join everything.
            leaders = np.flatnonzero(near[:row] & (originals[:row] == np.arange(row)))
            originals[row] = leaders[0] if len(leaders) else row
            if groups and groups[row]:
                originals[row] = named.setdefault(groups[row], originals[row])
    return originals


def thumbnails(dataset: Dataset, positions: Ints, preprocessing: Preprocessing) -> Floats:
    """A row an image. Noise leaves them as they are, and can move the features far."""

    def thumbnail(item: Item) -> Floats:
        assert not isinstance(item, ImageError)
        grey = Image.fromarray(preprocessing.unpadded(item).mean(axis=0))
        return np.array(grey.resize((_THUMBNAIL, _THUMBNAIL), Image.Resampling.BILINEAR)).ravel()

    return np.array(list(map(thumbnail, dataset.items_at(positions.tolist()))))


def draw_folds(originals: Ints, labels: Ints) -> Ints:
    """A fold for each image, with the classes spread evenly. Copies stay together."""
    units, members = np.unique(originals, return_inverse=True)
    order = np.lexsort((np.random.default_rng(0).permutation(len(units)), labels[units]))
    return (np.argsort(order) % FOLDS)[members]


def cross_fit(
    calibrate_on: Callable[[Bools], Head],
    examples: LabelledRows,
    folds: Ints,
    settings: FitSettings,
) -> Answers | None:
    """None if a fold leaves too few images to calibrate on."""
    if len(folds) - np.bincount(folds).max() < greatest_need(settings)[1]:
        return None
    pieces, numbers = [], np.unique(folds)
    with progress("Comparing on held-out images", len(numbers)) as advance:
        for fold in numbers:
            with _quiet():
                head = calibrate_on(folds != fold)
            held_out = examples.select(folds == fold)
            pieces.append(answers_of(head, held_out, settings.false_flag_rate))
            advance(1)
    return select(concatenate(pieces), np.argsort(np.argsort(folds, kind="stable")))


def answers_of(head: Head, examples: LabelledRows, false_flag_rate: float) -> Answers:
    def answers(scores: Scores, labels: Ints) -> Answers:
        # One more column, for a class that the head lacks or an image of none.
        probabilities = np.pad(scores.probabilities, [(0, 0), (0, 1)])
        in_set = np.pad(scores.in_set, [(0, 0), (0, 1)])
        columns = np.minimum(labels, head.layer.class_count)
        return Answers(
            *Outcomes.of(probabilities, scores.class_index, columns),
            labels=labels,
            predicted=scores.class_index,
            ood_score=scores.ood_score,
            flagged=is_flagged(scores.ood_p_value, false_flag_rate),
            covered=in_set[np.arange(len(labels)), columns],
            set_size=in_set.sum(axis=1),
            accepted=scores.accepted,
        )

    return examples.score(head, answers)


def trial_of(before: Answers, after: Answers) -> Trial:
    fields = ("predicted", "confidence", "flagged", "accepted")
    return Trial(after.labels, *(np.array([getattr(before, f), getattr(after, f)]) for f in fields))


def have_changed(head: Head, seen: Answers) -> bool:
    """Whether the head's guard would stop a stream of images like these."""
    excess = map(head.change_test.excess, seen.predicted.tolist(), seen.ood_score.tolist())
    return sum(excess) > _CHANGED * len(seen.labels)


def _mean_interval(terms: Floats | Ints) -> tuple[float, float]:
    mean, reach = float(terms.mean()), 1.96 * float(terms.std()) / len(terms) ** 0.5
    return max(mean - reach, 0), mean + reach


def _scaled(points: Floats, labels: Ints) -> Floats:
    """Two images of a class are then about 1 apart, however close a network brings them."""
    sums = np.zeros((labels.max() + 1, points.shape[1]))
    np.add.at(sums, labels, points)
    offsets = points - sums[labels] / np.bincount(labels)[labels, None]
    freedom = max(len(labels) - len(np.unique(labels)), 1)
    spreads = np.sqrt(np.square(offsets).sum(axis=0) / freedom)
    spreads += 0.1 * spreads.mean() + 1e-9
    return (points - points.mean(axis=0)) / spreads / np.sqrt(2 * points.shape[1])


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
