"""What the out-of-fold answers that `update` stores with a head show of it."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from ..base.arrays import Ints
from ..bundle.manifest import Manifest
from ..head.update import Trial
from .findings import Finding, is_too_many
from .versions import Answers, Sample, compare, worse

_RISK = 0.01
_LEAST_KAPPA = 0.2
# An accuracy that falls by more, on images that look the same, has more likely met wrong labels.
_MOST_UNSEEN_LOSS = 0.25


class TrialResult(NamedTuple):
    findings: list[Finding]  # the worse first
    faults: list[str]  # why the new head should not serve
    doubt: str | None  # why the labels prove nothing, either way
    old_is_over_budget: bool
    caution: str | None  # what to check all the same


def has_random_sample(head: Manifest) -> bool:
    """Whether it was calibrated on a labelled random sample of live images."""
    return head.provenance.get("validation") == "random sample"


def only_recalibrates(trial: Trial, head: Manifest) -> bool:
    """Whether nothing tried to learn from the labels."""
    return np.array_equal(*trial.predicted) and head.provenance.get("update") != "no gain"


def judge_trial(
    trial: Trial, old: Manifest, new: Manifest, *, has_changed: bool, is_stopped: bool
) -> TrialResult:
    """The last two are the guard's: the images are new to the old head, and it is not trusted."""
    columns = trial.predicted, trial.confidence, trial.flagged, trial.accepted
    before, after = (Answers(*(each[row] for each in columns)) for row in (0, 1))
    sample = Sample(None, old, new, before, after, trial.labels, is_stopped)
    findings = compare([sample], new.classes)
    faults = [each.phrase for each in worse(findings)]
    rows = trial.labels >= 0
    right, chance = _agreement(after.predicted[rows], trial.labels[rows])
    doubt, caution = _mixed_up(sample, has_changed), None
    if is_stopped:  # Then the old head is known to have failed, and is no witness.
        doubt, caution = None, doubt
    if not has_random_sample(new):
        doubt = "they are not known to be a random sample of the traffic"
    # With few images of all but one class, no head could show more than chance.
    if (1 - chance) * rows.sum() >= 10 and right - chance < _LEAST_KAPPA * (1 - chance):
        cause = "wrong or the network cannot read these images"
        agrees = f"it agrees with {right:.0%} of the labels, where chance gives {chance:.0%}"
        if only_recalibrates(trial, new):  # Then a low confidence is simply the truth.
            doubt = f"they are {cause}: {agrees}"
        else:
            faults.append(f"{agrees}, so they are {cause}")
    return TrialResult(findings, faults, doubt, sample.old_is_over_budget, caution)


def _mixed_up(sample: Sample, has_changed: bool) -> str | None:
    rows = (sample.labels >= 0) & (sample.labels < len(sample.old_head.classes))
    if not (count := int(rows.sum())):
        return None
    # A head learns swapped labels as well as right ones. Only the old head can tell.
    right, chance = _agreement(sample.old.predicted[rows], sample.labels[rows])
    validation, errors = sample.old_head.validation, round(count * (1 - right))
    usual = validation.after.accuracy
    flags = int(sample.old.flagged[rows].sum())
    has_changed |= is_too_many(flags, count, validation.false_flag_interval[1], _RISK)
    agrees = f"they may be mixed up: the old head agrees with {right:.0%} of them"
    if right < 0.75 * chance and is_too_many(errors, count, 1 - chance, _RISK):
        return f"{agrees}, which is less than chance"
    renamed, kept = _renaming(sample.old.predicted[rows], sample.labels[rows])
    if right - chance < _LEAST_KAPPA / 2 and renamed - right > 0.2 and kept < 0.2 * renamed:
        return f"{agrees}, and would with {renamed:.0%} if its classes had other names"
    if not has_changed and is_too_many(errors, count, min(1 - usual + _MOST_UNSEEN_LOSS, 1), 0.5):
        return f"{agrees}, against {usual:.0%} on its validation images, which look the same"
    return None


def _renaming(predicted: Ints, labels: Ints) -> tuple[float, float]:
    """The share that is right if each answer means its commonest label, and with no new name."""
    counts = Counter(zip(predicted.tolist(), labels.tolist(), strict=True))
    best = {said: (true, count) for (said, true), count in reversed(counts.most_common())}
    kept = sum(count for said, (true, count) in best.items() if said == true)
    return sum(count for _, count in best.values()) / len(labels), kept / len(labels)


def _agreement(predicted: Ints, labels: Ints) -> tuple[float, float]:
    """The share that is right, and what it would be with the answers shuffled."""
    classes = max(predicted.max(initial=0), labels.max(initial=0)) + 1
    said, true = (np.bincount(each, None, classes) for each in (predicted, labels))
    count = max(len(labels), 1)
    return float((predicted == labels).sum() / count), float(said @ true / count**2)
