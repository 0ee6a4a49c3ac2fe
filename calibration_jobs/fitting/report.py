"""What a fit tells the user: its figures, and warnings that the bundle may mislead."""

from collections.abc import Iterator, Sequence
from dataclasses import astuple
from functools import partial
from typing import Self

import numpy as np
from scipy.special import bdtrc

from ...models.base.backbone import Activations, Floats, Ints, LastLayer
from ...models.bundle.bundle import Bundle
from ...models.bundle.manifest import FitSettings, Manifest
from ...models.head.flag import is_flagged
from ...models.head.head import NEVER, Head, decide
from ..base.metrics import chance_margin
from ..base.progress import Block, Table
from ..base.rows import Rows, sample_mask, squared_distances
from .calibration import FittedHead, ValidationResults
from .features import Split

_FEW_ERRORS = 10
_LISTED_CLASSES = 5
_MIN_ECE_RISE = 0.005
_WRONG_SETUP = (
    "The preprocessing (--size, --mean, --std) or the class order (--classes) is probably wrong, "
    "and then so is this bundle. --expect checks both against production."
)

_COPY_SAMPLE = 256
_TRAINING_HARM = (
    "Calibrated on those, the confidence is too high and the flag fires too often on new images. "
    "Give --val images that the network has never seen."
)


def report(bundle: Bundle) -> list[Block]:
    return [*validation_report(bundle.manifest), *_budget_report(bundle)]


def validation_report(manifest: Manifest) -> Iterator[Block]:
    validation, settings = manifest.validation, manifest.settings
    figures = {"before (softmax)": validation.before, "after": validation.after}
    yield Table(
        [f"{validation.images} validation images", "accuracy", "confidence", "ECE", "NLL"],
        [
            [title, f"{q.accuracy:.1%}", f"{q.mean_confidence:.1%}", f"{q.ece:.3f}", f"{q.nll:.3f}"]
            for title, q in figures.items()
        ],
    )
    low, high = validation.false_flag_interval
    yield (
        f"The flag fires on {100 * settings.false_flag_rate:g}% of in-distribution images "
        f"(95% interval {low:.2%} to {high:.2%})."
    )


def fit_warnings(
    result: FittedHead,
    split: Split,
    settings: FitSettings,
    classes: Sequence[str],
    groups: Sequence[str] | None,
) -> Iterator[str]:
    """`groups` are those of the data set that the validation images are from."""
    held_out, validation = result.held_out, split.validation
    yield from split.warnings
    yield from training_image_warnings(
        result.head, split.fit, split.fit_labels, validation.rows, held_out
    )
    yield from validation_warnings(held_out, settings, classes)
    if settings.max_error is not None:
        kept = groups and [groups[int(position)] for position in split.positions]
        yield from _dependence_warnings(kept, validation.pixels)


def validation_warnings(
    held_out: ValidationResults, settings: FitSettings, classes: Sequence[str]
) -> Iterator[str]:
    yield from _unproven_promise(held_out, settings.max_error)
    if finding := near_chance(held_out, len(classes)):
        yield f"{finding} {_WRONG_SETUP}"
        return
    errors = int((~held_out.after.correct).sum())
    if errors < _FEW_ERRORS:
        yield (
            f"The network makes only {errors} error(s) on the validation set, too few to "
            "calibrate on with any precision. Add validation images."
        )
    yield from _overflagged_classes(held_out, settings, classes)
    yield from _calibration_hints(held_out, settings)
    yield from _worse_calibration(held_out, settings)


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


def near_chance(held_out: ValidationResults, class_count: int) -> str | None:
    count, accuracy = len(held_out.labels), float(held_out.after.correct.mean())
    chance = 1 / class_count
    if accuracy < chance + max(chance_margin(chance), 2 * (chance / count) ** 0.5):
        return f"Validation accuracy is {accuracy:.1%}, near chance ({chance:.1%}) or below it."
    return None


def _budget_report(bundle: Bundle) -> Iterator[Block]:
    budgets, chosen = bundle.head.budgets, bundle.manifest.settings.max_error
    if budgets is None:
        yield "This bundle is older than --max-error: fit it again to see what it could accept."
        return
    rows = [
        [f"{error:g}", "none can be proven" if least == NEVER else f"{least:.4f}", f"{share:.1%}"]
        for error, least, share in zip(*astuple(budgets), strict=True)
    ]
    yield Table(["--max-error", "confidence threshold", "accepted"], rows)
    if chosen is None and not budgets.shares.any():
        yield "To decide `accept` or `review`, add validation images, or allow more errors."
    elif chosen is None:
        yield "Fit with one of these for each result to say `accept` or `review`."
    elif share := budgets.shares[budgets.errors == chosen].sum():
        yield (
            f"This bundle accepts {share:.1%} of images like the validation set. With 90% "
            f"certainty, at most {100 * chosen:g}% of those are wrong."
        )
    else:
        yield f"With `fit --max-error {chosen:g}`, this bundle accepts no image."


def _dependence_warnings(groups: Sequence[str] | None, pixels: Floats | None) -> Iterator[str]:
    """For --max-error, whose test takes each validation image as new evidence."""
    assert pixels is not None
    count = len(pixels)
    distinct = len(np.unique(pixels, axis=0))
    if groups is not None:
        distinct = min(distinct, len({group or at for at, group in enumerate(groups)}))
    if distinct < 0.9 * count:
        yield (
            f"The {count} validation images are only {distinct} different pictures or groups. "
            "--max-error takes them as independent, so its promise is less certain than 90%. "
            "Keep one image of each."
        )


def _unproven_promise(held_out: ValidationResults, max_error: float | None) -> Iterator[str]:
    ranking = held_out.ranking
    if max_error is None or ranking.threshold(max_error) != NEVER:
        return
    if (needed := ranking.images_to_prove(max_error)) is None:
        cause = "even the most confident answers are wrong that often. Check the labels"
    else:
        rounded = round(needed, 2 - len(str(needed)))
        cause = f"at the error rates seen there, that takes about {rounded} images. Add some"
    yield (
        f"Every image will go to review. The {ranking.images} validation images cannot prove "
        f"--max-error {max_error:g}: {cause}, or allow more errors."
    )


def _overflagged_classes(
    held_out: ValidationResults, settings: FitSettings, classes: Sequence[str]
) -> Iterator[str]:
    rate = settings.false_flag_rate
    counts = np.bincount(held_out.labels, minlength=len(classes))
    flags = np.bincount(
        held_out.labels[is_flagged(held_out.p_values, rate)], minlength=len(classes)
    )
    # With many small classes, some pass 3α by chance alone.
    beyond_chance = bdtrc(flags - 1, counts, rate) < 0.1 / np.count_nonzero(counts)
    found = np.flatnonzero((flags > 3 * rate * counts) & beyond_chance)
    if len(found):
        listed = [f"{classes[c]!r} ({flags[c]} of {counts[c]})" for c in found[:_LISTED_CLASSES]]
        remedy = "Add images of them." if settings.per_class else "Fit with --per-class."
        yield (
            f"{len(found)} class(es) are flagged at over three times the false-flag rate: "
            f"{', '.join(listed)}. {remedy}"
        )


def _calibration_hints(held_out: ValidationResults, settings: FitSettings) -> Iterator[str]:
    sample = held_out.sample
    _, scaled_nll = sample.best_temperature()
    if not settings.class_offsets and (gain := sample.offsets_gain(0.001)) > 0.05:
        yield (
            "The network favours some classes more than the validation set does, as after "
            "training with class weights. If that set has production's class mix, fit with "
            f"--class-offsets: it lowers the NLL by about {gain:.0%}, and labels stay as they are."
        )
    after = held_out.after
    shortfall = float(after.correct.mean() - after.confidence.mean())
    # A cap on confidence is underconfident by request, and its cost is reported.
    expected = settings.tunes_temperature or settings.max_far_confidence is not None
    if expected or after.nll() <= 1.05 * scaled_nll:
        return
    if shortfall < -0.02:
        yield (
            f"The bundle is overconfident, by {-shortfall:.1%} on average: this posterior is too "
            "narrow. --link shared with --prior nll also tunes a temperature."
        )
    elif shortfall > 0.02:
        yield (
            f"The bundle is underconfident, by {shortfall:.1%} on average. A posterior can only "
            "lower confidence; --link shared with --prior nll also tunes a temperature."
        )


def _worse_calibration(held_out: ValidationResults, settings: FitSettings) -> Iterator[str]:
    before, after = held_out.before, held_out.after
    if after.ece() - before.ece() < max(after.chance_ece(), _MIN_ECE_RISE):
        return
    if settings.max_far_confidence is not None:
        remedy = "That is the cost of --max-far-confidence: raise it, or leave it out."
    elif not settings.tunes_temperature:
        remedy = "Fit with the default --link and --prior, which also tune a temperature."
    else:
        remedy = (
            "The fit minimises NLL, which a few confident errors can dominate. Look for wrong "
            "labels in --val, and until then prefer `map_confidence`."
        )
    yield (
        f"Calibration made the ECE worse: {after.ece():.3f}, where the network's own is "
        f"{before.ece():.3f}. {remedy}"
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
    among_sample = squared_distances(found.sample, found.sample)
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
        nearest = squared_distances(self.sample, rows).min(axis=1)
        self.distances = np.minimum(self.distances, nearest)

    def merge(self, other: Self) -> None:
        self.distances = np.minimum(self.distances, other.distances)
