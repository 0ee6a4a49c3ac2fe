"""The reasons not to promote a candidate. docs/serving.md#the-verdict explains each."""

import math
from collections.abc import Iterator

from scipy.special import bdtrc

from ....models.bundle.manifest import Manifest
from .tally import Tally

ENOUGH_IMAGES = 1000
ENOUGH_LABELS = 100
_SIGNIFICANCE = 0.01
_DEVIATIONS = 2.33  # the same, for a normal distribution
_MOST_OTHER_LABELS = 0.05
_MOST_CONFIDENCE_GAIN = 0.1
_LEAST_SQUARED_ERROR = 0.005  # that counts as worse


def faults(tally: Tally, serving: Manifest, candidate: Manifest) -> list[str]:
    found = [*_of_flags(tally, serving, candidate), *_of_feedback(tally, candidate)]
    if serving.settings.max_error is not None and candidate.settings.max_error is None:
        found.append(
            "It makes no decisions, and the serving version does. Fit it with --max-error."
        )
    if tally.named >= ENOUGH_LABELS:
        return found
    remedy = f"Send feedback for {ENOUGH_LABELS} of these images to show that it is right."
    if (share := tally.other_labels / tally.images) > _MOST_OTHER_LABELS:
        found.append(f"It gives another label to {share:.0%} of the images. {remedy}")
    gain = (tally.candidate.confidence - tally.serving.confidence) / tally.images
    if gain > _MOST_CONFIDENCE_GAIN and not has_random_sample(candidate):
        found.append(f"Its confidence is higher by {gain:.2f} on average. {remedy}")
    return found


def fails_often(tally: Tally) -> bool:
    return tally.failed >= max(10, tally.images / 100)


def has_random_sample(candidate: Manifest) -> bool:
    """Whether it was recalibrated on a labelled random sample of live images."""
    return candidate.provenance.get("validation") == "random sample"


def drops_flags(tally: Tally, serving: Manifest, candidate: Manifest) -> bool:
    """More of them than the two versions' false flags can explain."""
    old, new, images = tally.serving, tally.candidate, tally.images
    most_old = serving.validation.false_flag_interval[1]
    least_new = candidate.validation.false_flag_interval[0]
    noise = _DEVIATIONS * math.sqrt(old.flags_alone + new.flags_alone)
    return (
        old.flags - new.flags > max(most_old - least_new, 0) * images + noise
        or old.flags_alone > most_old * images + noise
        # On ordinary traffic, a flag that has gone blind shows only in this ratio.
        or new.flags + _DEVIATIONS * math.sqrt(new.flags + 1)
        < old.flags * min(least_new / most_old, 1) / 2
    )


def _of_flags(tally: Tally, serving: Manifest, candidate: Manifest) -> Iterator[str]:
    old, new, images = tally.serving, tally.candidate, tally.images
    new_rate, old_rate = new.flags / images, old.flags / images
    rates = f"It flags {new_rate:.1%} of the images, and the serving version {old_rate:.1%}."
    if drops_flags(tally, serving, candidate) and not has_random_sample(candidate):
        yield (
            f"{rates} It takes for usual {old.flags_alone / old.flags:.0%} of what that one flags, "
            "so a drift alert would end with nothing mended. Recalibrate it on a labelled random "
            "sample of the traffic (serve --sample-rate)."
        )
    room = max(
        candidate.validation.false_flag_interval[1] - serving.validation.false_flag_interval[0], 0
    )
    if new.flags - old.flags > room * images + _DEVIATIONS * math.sqrt(
        old.flags_alone + new.flags_alone
    ):
        yield f"{rates} Its validation images are less like this traffic. Recalibrate it."


def _of_feedback(tally: Tally, candidate: Manifest) -> Iterator[str]:
    old, new, count = tally.serving, tally.candidate, tally.labelled
    if not count:
        return
    # McNemar's exact test: only the images that one of them alone gets right say anything.
    if _is_too_many(old.correct_alone, old.correct_alone + new.correct_alone, 0.5):
        yield (
            f"Its accuracy is {new.correct / count:.1%} on {count} labelled images, and the "
            f"serving version's {old.correct / count:.1%}."
        )
    gap = (new.squared_error - old.squared_error) / count
    noise = math.sqrt(max(tally.squared_error_gaps / count - gap**2, 0) / count)
    if count >= ENOUGH_LABELS and gap > max(_DEVIATIONS * noise, _LEAST_SQUARED_ERROR):
        yield (
            f"Its confidence fits {count} labelled images less well: the Brier score is "
            f"{new.squared_error / count:.3f}, against {old.squared_error / count:.3f}."
        )
    if budget := candidate.settings.max_error:
        allowed = max(budget, old.accepted_wrongly / max(old.accepted, 1))
        if _is_too_many(new.accepted_wrongly, new.accepted, allowed):
            yield (
                f"Of the {new.accepted} labelled images that it accepts, "
                f"{new.accepted_wrongly / new.accepted:.1%} are wrong. Its budget is {budget:.1%}."
            )


def _is_too_many(count: int, trials: int, chance: float) -> bool:
    return count > 0 and bdtrc(count - 1, trials, chance) < _SIGNIFICANCE
