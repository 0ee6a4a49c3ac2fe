"""What a fit tells the user: its figures, and warnings that the bundle may mislead."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import astuple
from functools import partial
from typing import Self

import numpy as np
from scipy.special import bdtrc

from ...models.base.backbone import Activations, Floats, Ints
from ...models.bundle.bundle import Bundle
from ...models.bundle.manifest import Manifest
from ...models.head.head import NEVER, decide
from ..base.metrics import chance_margin
from ..base.progress import Block, Table
from ..base.rows import Rows, sample_mask, squared_distances
from .calibration import FittedHead
from .checks import MEMORISED, error_share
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
    result: FittedHead, split: Split, classes: Sequence[str], groups: Sequence[str] | None
) -> Iterator[str]:
    """`groups` are those of the data set that the validation images are from."""
    yield from split.warnings
    yield from training_image_warnings(result, split.fit, split.fit_labels, split.validation.rows)
    yield from validation_warnings(result, classes)
    if result.settings.max_error is not None:
        kept = groups and [groups[int(position)] for position in split.positions]
        yield from _dependence_warnings(kept, split.validation.pixels)


def validation_warnings(result: FittedHead, classes: Sequence[str]) -> Iterator[str]:
    yield from _unproven_promise(result)
    if finding := near_chance(result):
        yield f"{finding} {_WRONG_SETUP}"
        return
    errors = int((~result.after.correct).sum())
    if errors < _FEW_ERRORS:
        yield (
            f"The network makes only {errors} error(s) on the validation set, too few to "
            "calibrate on with any precision. Add validation images."
        )
    yield from _overflagged_classes(result, classes)
    yield from _calibration_hints(result)
    yield from _worse_calibration(result)


def training_image_warnings(
    result: FittedHead, fit: Rows, fit_labels: Ints, validation: Rows
) -> Iterator[str]:
    copies = _share_of_copies(fit, validation)
    if copies > 0.02:
        yield (
            f"The validation images look like training images: about {copies:.0%} of them are "
            f"also in --data, or nearly so. {_TRAINING_HARM}"
        )
    elif _as_easy_as_training(result, fit, fit_labels):
        yield (
            "The validation images look like training images: the network gets "
            f"{result.after.correct.mean():.1%} of them right, and finds them no harder than "
            f"--data. {_TRAINING_HARM}"
        )


def near_chance(result: FittedHead) -> str | None:
    count, accuracy = len(result.labels), float(result.after.correct.mean())
    chance = 1 / result.head.layer.class_count
    # Capped, or with a handful of images even a faultless network would be near chance.
    noise = min(2 * (chance / count) ** 0.5, (1 - chance) / 2)
    if accuracy < chance + max(chance_margin(chance), noise):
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


def _unproven_promise(result: FittedHead) -> Iterator[str]:
    ranking, max_error = result.ranking, result.settings.max_error
    if max_error is None or result.fitted.accept_threshold != NEVER:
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


def _overflagged_classes(result: FittedHead, classes: Sequence[str]) -> Iterator[str]:
    settings, rate = result.settings, result.settings.false_flag_rate
    counts = np.bincount(result.labels, minlength=len(classes))
    flags = np.bincount(result.labels[result.flagged], minlength=len(classes))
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


def _calibration_hints(result: FittedHead) -> Iterator[str]:
    settings, sample, after = result.settings, result.sample, result.after
    _, scaled_nll = sample.best_temperature()
    if not settings.class_offsets and (gain := sample.offsets_gain(0.001)) > 0.05:
        yield (
            "The network favours some classes more than the validation set does, as after "
            "training with class weights. If that set has production's class mix, fit with "
            f"--class-offsets: it lowers the NLL by about {gain:.0%}, and labels stay as they are."
        )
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


def _worse_calibration(result: FittedHead) -> Iterator[str]:
    settings, before, after = result.settings, result.before, result.after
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


def _as_easy_as_training(result: FittedHead, fit: Rows, fit_labels: Ints) -> bool:
    count, errors = len(result.labels), int((~result.after.correct).sum())
    known = fit_labels >= 0
    share = error_share(result.after.correct, result.labels)
    if share > MEMORISED or not known.any():
        return share <= 0.005
    layer, threshold = result.head.layer, result.settings.decision_threshold
    guess = partial(_EachBatch, lambda batch: decide(layer.logits(batch.features), threshold))
    guesses = np.concatenate(fit.accumulate("Counting the errors on --data", guess).found)
    fit_errors = (guesses != fit_labels)[known]
    return bool(bdtrc(errors - 1, count, (fit_errors.sum() + 1) / (len(fit_errors) + 2)) > 0.01)


def _share_of_copies(fit: Rows, validation: Rows) -> float:
    """Of a validation sample, the share far nearer to a fit image than neighbours usually are."""
    sample = np.hstack(validation.select(sample_mask(len(validation), _COPY_SAMPLE)).load())
    centre, spread = sample.mean(axis=0), sample.std(axis=0)
    spread = spread + 0.1 * spread.mean() + 1e-12
    sample = (sample - centre) / spread

    def nearest(batch: Activations) -> Floats:
        return squared_distances(sample, (np.hstack(batch) - centre) / spread).min(axis=1)

    search = fit.accumulate("Looking for validation images in --data", partial(_EachBatch, nearest))
    among_sample = squared_distances(sample, sample)
    np.fill_diagonal(among_sample, np.inf)
    spacing = among_sample.min(axis=1)
    # In a tight class, such as handwritten ones, different images lie close too.
    near = 0.2**2 * np.minimum(spacing, np.median(spacing))
    return float(np.mean(np.min(search.found, axis=0) <= near))


class _EachBatch:
    """What a function gives for each batch of rows, in order."""

    def __init__(self, function: Callable[[Activations], np.ndarray]) -> None:
        self._function = function
        self.found: list[np.ndarray] = []

    def add(self, batch: Activations) -> None:
        self.found.append(self._function(batch))

    def merge(self, other: Self) -> None:
        self.found += other.found
