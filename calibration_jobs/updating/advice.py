"""What to know about a new head before it is released, and what more labels would bring."""

from collections.abc import Iterator

import numpy as np
from scipy.special import bdtrc

from ...models.base.arrays import Bools, Ints
from ...models.bundle.manifest import FitSettings, Manifest
from ...models.head.decision import NEVER
from ...models.head.update import labels_wanted
from ..base.metrics import false_flag_interval
from ..fit.advice import near_chance
from ..fit.calibration import FittedHead
from ..fit.decision import Ranking
from .comparison import Answers, Figures
from .labels import Labelled

_NEARLY_ALL = 0.9
_BY_CHANCE = 0.01
_GOOD_ECE = 0.05
_FORECASTS = (100, 200, 500, 1000, 2000, 5000)  # further labels
_WORTH_LABELLING = 0.1  # a rise in the share that is accepted


def forecast(ranking: Ranking, max_error: float | None) -> list[tuple[int, float]]:
    """If the layer learns no more from them, so it errs on the low side."""
    if max_error is None or not ranking.images:
        return []
    best, steps = (
        float(np.sum(ranking.confidence >= ranking.threshold(max_error)) / ranking.images),
        [],
    )
    for more in _FORECASTS:
        if (
            share := ranking.share_with(ranking.images + more, max_error)
        ) > best + _WORTH_LABELLING:
            steps.append((more, best := share))
    return steps


def label_warnings(
    labelled: Labelled, before: Answers, labels: Ints, is_random: bool, is_fair: bool
) -> Iterator[str]:
    """`labels` are those that calibrated."""
    rate, classes = labelled.manifest.settings.false_flag_rate, labelled.manifest.classes
    if len(labels) < (wanted := labels_wanted(rate)):
        low, high = false_flag_interval(len(labels), rate)
        yield (
            f"{len(labels)} labelled images are too few to calibrate on well: the real false-flag "
            f"rate may lie anywhere from {low:.2%} to {high:.2%}, and the confidence is as unsure. "
            f"Label at least {wanted}."
        )
    if not is_random:
        yield (
            f"Under {labelled.fewest} of the labels are of the random sample. The others were kept "
            "for a reason, or over 1 in 20 were skipped, so they can teach but prove nothing: the "
            "new head accepts no image, and its confidence and flag suit only images like these. "
            "Label the random sample on the server's review page, and its skipped images too "
            "(serve --sample-rate)."
        )
    # A random sample that is all flagged means that all traffic changed, which is no bias.
    elif labelled.doubt and not labelled.is_export and before.flagged.mean() >= _NEARLY_ALL:
        yield (
            "This looks like a set of flagged images, not a random sample: the old version flags "
            f"{before.flagged.mean():.0%} of it. Unless all traffic is now like this, do not "
            "release the new version: its confidence and its flag would be wrong for ordinary "
            "images. Use the export of a server's random sample (serve --sample-rate)."
        )
    elif labelled.doubt:
        yield labelled.doubt
    missing = [classes[at] for at in np.setdiff1d(range(len(classes)), labels).tolist()]
    if missing and len(labels) >= 10 * len(classes):
        yield (
            f"No label is of {', '.join(map(repr, missing[:5]))}{', …' * (len(missing) > 5)}. If "
            "such images still come, nothing here shows how the new head does on them, and the "
            "error budget does not cover them. Label a random sample of all the traffic."
        )
    if not is_fair:
        yield (
            "Nearly all of these images taught the old head, so `before` flatters it. Label some "
            "more to compare the two."
        )


def head_warnings(
    result: FittedHead, old: FitSettings, new: FitSettings, is_random: bool
) -> Iterator[str]:
    if cause := near_chance(result.held_out, result.head.layer.class_count):
        yield f"{cause} The labels are wrong, or the network cannot read these images."
    if is_random and new.max_error and result.fitted.accept_threshold == NEVER:
        yield (
            f"Every image will go to review: {result.held_out.ranking.images} different labelled "
            f"images cannot prove that at most {100 * new.max_error:g}% of the accepted ones are "
            "wrong. Label more."
        )
    if (old.decision_threshold, old.max_far_confidence) != (
        new.decision_threshold,
        new.max_far_confidence,
    ):
        yield (
            "With more than two classes, the label is the largest logit, and the confidence has no "
            "cap. The binary model's decision threshold and cap no longer apply to this head."
        )


def lost_flag_warnings(old: Manifest, old_flags: Bools, new_flags: Bools) -> Iterator[str]:
    """Any two versions disagree on some of their false flags, so the old must flag far more."""
    rate, count, flags = old.settings.false_flag_rate, len(old_flags), int(old_flags.sum())
    highest_usual = max(old.validation.false_flag_interval[1], min(2 * rate, rate + 0.1))
    if bdtrc(flags - 1, count, highest_usual) < _BY_CHANCE:
        yield (
            f"The old version flags {flags / count:.0%} of these images, and the new one takes "
            f"{1 - new_flags[old_flags].mean():.0%} of those for usual. Images like them will no "
            "longer be flagged or count as drift, and real outliers will be caught less often. "
            "That is right if the change is here to stay. If it is a fault, such as a failing "
            "lamp, mend that and keep the old version."
        )


def poor_calibration_warnings(after: Figures | None) -> Iterator[str]:
    if after is not None and after.ece > max(_GOOD_ECE, 2 * after.chance_ece):
        yield (
            f"The new version is still poorly calibrated: its ECE on held-out images is "
            f"{after.ece:.3f}. Check the labels, and label more images."
        )
