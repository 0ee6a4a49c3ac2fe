"""Warnings, from the validation set alone, that a bundle may mislead."""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy.special import bdtrc

from ...models.base.arrays import Floats
from ...models.bundle.manifest import FitSettings
from ...models.head.decision import NEVER
from ...models.head.ood.conformal import is_flagged
from ..base.metrics import chance_margin
from .calibration import ValidationResults

_FEW_ERRORS = 10
_LISTED_CLASSES = 5
_LEAST_ECE_RISE = 0.005
_WRONG_SETUP = (
    "The preprocessing (--size, --mean, --std) or the class order (--classes) is probably wrong, "
    "and then so is this bundle. --expect checks both against production."
)


def near_chance(held_out: ValidationResults, class_count: int) -> str | None:
    count, accuracy = len(held_out.labels), float(held_out.after.correct.mean())
    chance = 1 / class_count
    if accuracy < chance + max(chance_margin(chance), 2 * (chance / count) ** 0.5):
        return f"Validation accuracy is {accuracy:.1%}, near chance ({chance:.1%}) or below it."
    return None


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


def dependence_warnings(groups: Sequence[str] | None, pixels: Floats | None) -> Iterator[str]:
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
    if after.ece() - before.ece() < max(after.chance_ece(), _LEAST_ECE_RISE):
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
