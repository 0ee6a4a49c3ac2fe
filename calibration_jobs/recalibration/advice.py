"""Warnings that only a recalibration can earn. `fit/advice.py` has those of any calibration."""

import math
from collections.abc import Iterator

from scipy.special import bdtrc

from ...models.base.arrays import Bools
from ...models.bundle.manifest import Manifest
from ..base.metrics import false_flag_interval
from .comparison import Figures
from .sampling import Sampling

NEAR_CHANCE_CAUSE = (
    "The labels are wrong, or the network cannot read these images, which no calibration mends."
)

_FEWEST_IMAGES = 200
_FEWEST_FLAGS = 5  # among the validation images, for a threshold to rest on
_NEARLY_ALL = 0.9
_BY_CHANCE = 0.01
_GOOD_ECE = 0.05


def size_warnings(count: int, false_flag_rate: float) -> Iterator[str]:
    wanted = max(_FEWEST_IMAGES, math.ceil(_FEWEST_FLAGS / false_flag_rate))
    if count < wanted:
        low, high = false_flag_interval(count, false_flag_rate)
        yield (
            f"{count} labelled images are too few to calibrate on well: the real false-flag rate "
            f"may lie anywhere from {low:.2%} to {high:.2%}, and the confidence is as unsure. "
            f"Label at least {wanted}."
        )


def sampling_warnings(sampling: Sampling, old_flags: Bools) -> Iterator[str]:
    if sampling.doubt is None:
        return
    # A random sample that is all flagged means that all traffic changed, which is no bias.
    if sampling.model is None and old_flags.mean() >= _NEARLY_ALL:
        yield (
            f"--val looks like a set of flagged images, not a random sample: the old version flags "
            f"{old_flags.mean():.0%} of it. Unless all traffic is now like this, do not release "
            "the new version: its confidence and its flag would be wrong for ordinary images. Use "
            "the export of a server's random sample (serve --sample-rate)."
        )
    else:
        yield sampling.doubt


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
            f"{after.ece:.3f}. Scaling the confidence does no better on them. Check the "
            "labels, or train the network on such images."
        )
