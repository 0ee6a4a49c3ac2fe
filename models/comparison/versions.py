"""Compares two versions' answers to the same images: in all, for each source and for each class."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..base.arrays import Bools, Floats, Ints
from ..bundle.manifest import Manifest
from . import paired
from .findings import (
    WITHIN_NOISE,
    WORSE,
    Change,
    Finding,
    Subject,
    is_too_many,
    judge,
    refit_variance,
    worst_first,
)

NO_CLASS, UNLABELLED = -1, -2
_OVER_BUDGET_BY_CHANCE = 0.1


class Answers(NamedTuple):
    """One version's, a row an image."""

    predicted: Ints  # in the list of classes that both versions share
    confidence: Floats
    flagged: Bools
    accepted: Bools


class Sample(NamedTuple):
    """Images that one head of each version has answered."""

    source: str | None  # None if they are of no one source
    old_head: Manifest
    new_head: Manifest
    old: Answers
    new: Answers
    labels: Ints  # or NO_CLASS, or UNLABELLED
    is_stopped: bool = False  # The old head is not to be trusted here, as its guard says.

    @property
    def old_is_over_budget(self) -> bool:
        budget = self.old_head.settings.max_error
        wrong = (self.old.predicted != self.labels)[self.old.accepted & (self.labels != UNLABELLED)]
        count = int(wrong.sum())
        return bool(budget and is_too_many(count, len(wrong), budget, _OVER_BUDGET_BY_CHANCE))

    @property
    def may_accept_less(self) -> bool:
        """Whether it does, and the old head has no right to what it accepts."""
        is_less = bool(self.new.accepted.sum() < self.old.accepted.sum())
        return is_less and (self.is_stopped or self.old_is_over_budget)


def shared_classes(new: Sequence[str], old: Sequence[str]) -> tuple[list[str], Ints]:
    """The new classes and then those that only `old` has, and the place of each old one there."""

    def keys(names: Sequence[str]) -> Iterator[tuple[str, int]]:
        seen = Counter[str]()  # Two classes may have one name.
        for name in names:
            seen[name] += 1
            yield name, seen[name]

    places = {key: place for place, key in enumerate(keys(new))}
    of_old = [places.setdefault(key, len(places)) for key in keys(old)]
    return [name for name, _ in places], np.array(of_old)


def changed_heads(old: Manifest, new: Manifest) -> dict[str, tuple[Manifest, Manifest]]:
    """By source. "" stands for all those that have a head in neither version."""
    sources = dict.fromkeys(["", *old.heads, *new.heads])
    heads = {source: (old.for_source(source), new.for_source(source)) for source in sources}
    return {
        source: (was, now)
        for source, (was, now) in heads.items()
        if was.version_of_head() != now.version_of_head()
    }


def losses(source: str | None, old: Manifest, new: Manifest) -> list[Finding]:
    """What the new head cannot do at all, which takes no image to show."""
    names, _ = shared_classes(new.classes, old.classes)
    lost = [("has_class", Subject(source, name)) for name in names[len(new.classes) :]]
    if old.settings.max_error is not None and new.settings.max_error is None:
        lost.append(("decides", Subject(source)))
    return [Finding(figure, subject, 0, 1, 0, 0, WORSE) for figure, subject in lost]


def compare(
    samples: Sequence[Sample], classes: Sequence[str], more: Iterable[Change] = ()
) -> list[Finding]:
    """The worse first. `more` are further figures, which share the allowance for chance.

    A source or a class is listed only where the versions differ on it.
    """
    changes = [*more]
    if samples := [each for each in samples if len(each.labels)]:
        changes += [*_of_answers(samples, Subject()), *_of_classes(samples, classes)]
    for each in samples if len(samples) > 1 else ():
        if each.source is not None:
            found = _of_answers([each], Subject(each.source))
            changes += [change for change in found if change.difference.error]
    findings = worst_first(judge(changes))
    if any(each.figure == "accepted" for each in worse(findings)):  # Each class would repeat it.
        return [each for each in findings if each.figure != "class_accepted"]
    return findings


def worse(findings: Iterable[Finding]) -> list[Finding]:
    return [each for each in findings if each.verdict == WORSE]


def nearly_worse(findings: Iterable[Finding]) -> Finding | None:
    """With few images the noise is wide, and a loss that it hides should still be read."""
    quiet = (f for f in findings if f.verdict == WITHIN_NOISE and f.subject.class_name is None)
    return next((each for each in quiet if -each.gain > each.noise / 2), None)


def pooled(samples: Sequence[Sample]) -> Sample:
    """Of sources that the same two heads answer."""
    old, new, labels, _ = _joined(samples)
    return Sample(None, samples[0].old_head, samples[0].new_head, old, new, labels)


def _joined(samples: Sequence[Sample]) -> tuple[Answers, Answers, Ints, float]:
    old = Answers(*map(np.concatenate, zip(*(each.old for each in samples), strict=True)))
    new = Answers(*map(np.concatenate, zip(*(each.new for each in samples), strict=True)))
    refit = max(refit_variance(each.old_head, each.new_head) for each in samples)
    return old, new, np.concatenate([each.labels for each in samples]), refit


def _deciding(samples: Sequence[Sample]) -> list[Sample]:
    """Those on which the new head should accept as much as the old."""
    return [
        each
        for each in samples
        if each.old_head.settings.max_error
        and each.new_head.settings.max_error
        and not each.may_accept_less
    ]


def _of_answers(samples: Sequence[Sample], subject: Subject) -> Iterator[Change]:
    if deciding := _deciding(samples):
        old, new, _, refit = _joined(deciding)
        difference = paired.of_means(old.accepted, new.accepted)
        yield Change("accepted", difference, _unless_all_lost(difference, refit), subject)
    old, new, labels, refit = _joined(samples)
    if (usual := labels != NO_CLASS).any():
        flags = paired.of_means(old.flagged[usual], new.flagged[usual])
        yield Change("false_flag_rate", flags, refit, subject)
    if not (known := labels != UNLABELLED).any():
        return
    old, new = (Answers._make(part[known] for part in each) for each in (old, new))
    right = old.predicted == labels[known], new.predicted == labels[known]
    yield Change("accuracy", paired.of_means(*right), refit, subject)
    yield Change("ece", paired.of_ece((old.confidence, new.confidence), right), refit, subject)
    # Elsewhere, a version that is surely wrong would beat one that is probably right.
    if (same := old.predicted == new.predicted).any():
        squares = (np.square(each.confidence - right[0])[same] for each in (old, new))
        yield Change("confidence_brier", paired.of_means(*squares), refit, subject)
    if new.accepted.any():
        rate = float(np.mean(~right[1][new.accepted]))
        errors = paired.Difference(0, rate, rate, 0, 0)
        if old.accepted.any():
            errors = paired.of_error_rates((~right[0], ~right[1]), (old.accepted, new.accepted))
        heads = [head for each in samples for head in (each.old_head, each.new_head)]
        budget = min(head.settings.max_error or 1 for head in heads)
        errors = errors._replace(images=int(new.accepted.sum()))
        yield Change("accepted_errors", errors, refit, subject, budget)


def _of_classes(samples: Sequence[Sample], classes: Sequence[str]) -> Iterator[Change]:
    def shares(groups: Ints, old: Bools, new: Bools) -> Iterator[tuple[int, paired.Difference]]:
        kinds = (old, new, old != new, np.ones(len(groups), bool))
        counts = [np.bincount(groups[each & (groups >= 0)], None, len(classes)) for each in kinds]
        for at in np.flatnonzero(counts[2]).tolist():
            yield at, paired.of_counts(*(int(each[at]) for each in counts))

    old, new, labels, refit = _joined(samples)
    was, now = (_f1(each.predicted, labels, len(classes)) for each in (old, new))
    for at, recall in shares(labels, old.predicted == labels, new.predicted == labels):
        # A head that takes everything for one class is never wrong on it, and its repair is.
        if recall.new >= recall.old or now[at] < was[at]:
            yield Change("recall", recall, refit, Subject(class_name=classes[at]))
    if deciding := _deciding(samples):
        old, new, labels, refit = _joined(deciding)
        # By the old answer unless a label denies it, so that it needs none.
        groups = np.where((labels == UNLABELLED) | (labels == old.predicted), old.predicted, -1)
        for at, share in shares(groups, old.accepted, new.accepted):
            subject = Subject(class_name=classes[at])
            yield Change("class_accepted", share, _unless_all_lost(share, refit), subject)


def _unless_all_lost(accepted: paired.Difference, refit: float) -> float:
    """No luck with the validation images excuses accepting none in place of most."""
    return 0 if accepted.new == 0 and accepted.old >= 0.5 else refit


def _f1(predicted: Ints, labels: Ints, classes: int) -> Floats:
    hits, said, true = (
        np.bincount(each, None, classes)
        for each in (
            labels[predicted == labels],
            predicted[labels != UNLABELLED],
            labels[labels >= 0],
        )
    )
    return 2 * hits / np.maximum(said + true, 1)
