"""Whether to promote a candidate. docs/serving.md#the-verdict explains each rule.

`models.comparison` says what is worse. This adds how much evidence each changed head needs.
"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Literal, NamedTuple

import numpy as np
from scipy.special import ndtri

from ....models.comparison.findings import is_too_many
from ....models.comparison.trials import (
    TrialResult,
    has_random_sample,
    judge_trial,
    only_recalibrates,
)
from ....models.comparison.versions import (
    UNLABELLED,
    Sample,
    compare,
    losses,
    nearly_worse,
    pooled,
    worse,
)
from ....models.head.update import Trial
from .tally import Tally

Verdict = Literal["pass", "fail", "not_enough_traffic"]

ENOUGH_IMAGES = 1000
ENOUGH_LABELS = 100
_IMAGES_OF_A_SOURCE = 100
# A trial does not say which sources it was of, so one head for several must meet them live.
_IMAGES_OF_A_SHARED_HEAD = 200
_LABELS_OF_A_CLASS = 10
_SIGNIFICANCE = 0.01
_MOST_OTHER_LABELS = 0.05
_MOST_CONFIDENCE_GAIN = 0.1
_MORE_REVIEWS = 0.1
_MOST_REASONS = 10


class Sources(NamedTuple):
    """What the server knows of the serving version's sources."""

    named: Collection[str] = ()
    stopped: Collection[str] = ()  # by the guard
    changed: Collection[str] = ()  # of those, the ones whose images have


class Judgement(NamedTuple):
    verdict: Verdict
    reasons: list[str]
    notes: list[str]


def fails_often(tally: Tally) -> bool:
    return tally.failed >= max(10, tally.images / 100)


def judge(tally: Tally, trials: Mapping[str, Trial | None], sources: Sources) -> Judgement:
    """`trials` are those of the candidate's heads, by source."""
    reasons, notes, vouched = [], [], dict[str, TrialResult]()
    doubted = set[str]()
    for key, (old, new) in tally.changed_heads.items():
        reasons += [_sentence(each.phrase) for each in losses(key or None, old, new)]
        if (trial := trials.get(key)) is None or new.previous_head != old.version_of_head():
            continue
        has_changed, is_stopped = (
            key in map(tally.head_of, each) for each in (sources.changed, sources.stopped)
        )
        result = judge_trial(trial, old, new, has_changed=has_changed, is_stopped=is_stopped)
        labels = f"{len(trial.labels)} labels that made {_head(key)}"
        if result.faults and has_random_sample(new):
            reasons += [f"On the {labels}, {fault}." for fault in result.faults]
        elif result.doubt:
            if not only_recalibrates(trial, new):
                doubted.add(key)
            notes.append(f"The {labels} are no evidence, as {result.doubt}.")
        else:
            vouched[key] = result
            figures = [
                each.phrase for each in result.findings if each.figure == "accuracy" and each.gain
            ]
            figures += [each.phrase for each in [nearly_worse(result.findings)] if each]
            told = "".join(f"; {each}" for each in dict.fromkeys(figures))
            notes.append(f"On the {labels}, each held out, nothing is clearly worse{told}.")
            if result.caution:
                notes.append(f"Look at some of the {labels}, as {result.caution}.")

    is_shared = any(source and not tally.head_of(source) for source in sources.named)
    samples = [
        (key, each._replace(is_stopped=True))
        if key in vouched and vouched[key].old_is_over_budget and (key or not is_shared)
        else (key, each)
        for key, each in tally.samples(sources.stopped)
    ]
    waiting = list(_missing_traffic(tally, samples, vouched, is_shared))
    if waiting and not reasons:
        return Judgement("not_enough_traffic", waiting[:_MOST_REASONS], notes)
    if not waiting:
        live = [each for _, each in samples]
        findings = worse(compare(live, tally.classes))
        reasons += [f"On {each.images} live images, {each.phrase}." for each in findings]
        for key, (_, new) in tally.changed_heads.items():
            # A stale candidate would answer a repaired source with a head that never saw it.
            is_calibrated = key in trials and key not in doubted and has_random_sample(new)
            own = [each for head, each in samples if head == key]
            if key in vouched:
                own = [each for each in own if is_shared and not (key or each.is_stopped)]
            rules = partial(_unproven, tally.classes, key in vouched, is_calibrated)
            found = [reason for each in own for reason in rules(each, live)]
            if len(own) > 1 and not found:  # Many small sources show together what none does alone.
                found = rules(whole := pooled(own), [whole])
            reasons += found
    if len(reasons) > _MOST_REASONS:
        reasons[_MOST_REASONS:] = [f"There are {len(reasons) - _MOST_REASONS} more."]
    if reasons:
        return Judgement("fail", reasons, notes)
    return Judgement("pass", [], notes + list(_notes(tally, samples, vouched)))


def _missing_traffic(
    tally: Tally, samples: Sequence[tuple[str, Sample]], vouched: Collection[str], is_shared: bool
) -> Iterator[str]:
    counts = dict.fromkeys(tally.changed_heads, 0)
    for key, sample in samples:
        counts[key] += len(sample.labels)
    unproven = {key: count for key, count in counts.items() if key not in vouched}
    if unproven and (images := sum(unproven.values())) < ENOUGH_IMAGES:
        whose = "" if images == tally.images else " on the heads that need it"
        yield f"{images} images have been compared{whose}, and it takes {ENOUGH_IMAGES}."
        return
    wanted = dict.fromkeys(unproven, _IMAGES_OF_A_SOURCE)
    if is_shared and "" in vouched:
        wanted[""] = _IMAGES_OF_A_SHARED_HEAD
    for key, least in wanted.items():
        if counts[key] < least:
            yield f"{counts[key]} images have been compared on {_head(key)}, and it takes {least}."


def _unproven(
    classes: Sequence[str],
    is_vouched: bool,
    is_calibrated: bool,
    sample: Sample,
    live: Sequence[Sample],
) -> Iterator[str]:
    """Changes that may be right, which only labels could show."""
    old, new, images = sample.old, sample.new, len(sample.labels)
    these = f"the images of {sample.source!r}" if sample.source else "the images"
    if not is_calibrated and _drops_flags(sample, len(live)):
        yield (
            f"It flags {new.flagged.mean():.1%} of {these}, and the serving version "
            f"{old.flagged.mean():.1%}. It takes for usual {np.mean(~new.flagged[old.flagged]):.0%}"
            " of what that one flags, so a drift alert would end with nothing mended. Update or "
            "recalibrate it on a labelled random sample of the traffic (serve --sample-rate)."
        )
    # Each source needs its share of the labels, and at least a few.
    share = images / sum(len(each.labels) for each in live)
    wanted = max(math.ceil(ENOUGH_LABELS * share / 2), _LABELS_OF_A_CLASS)
    named = sum(int((each.labels >= 0).sum()) for each in live)
    relabelled = old.predicted != new.predicted
    if named < ENOUGH_LABELS or (sample.labels >= 0).sum() < wanted:
        wanted = ENOUGH_LABELS if named < ENOUGH_LABELS else wanted
        remedy = f"Send feedback for {wanted} of these images to show that it is right."
        # On a source that is as it was, a repair can mend no more than the old head gets wrong.
        mended = (1 - sample.old_head.validation.after.accuracy) * is_vouched
        allowed = min(_MOST_OTHER_LABELS + mended, 1)
        if is_too_many(int(relabelled.sum()), images, allowed, _risk(live)):
            yield f"It gives another label to {relabelled.mean():.0%} of {these}. {remedy}"
            return
        gain = float(np.mean(new.confidence - old.confidence))
        if gain > _MOST_CONFIDENCE_GAIN and images >= _IMAGES_OF_A_SOURCE and not is_calibrated:
            yield f"Its confidence in {these} is higher by {gain:.2f} on average. {remedy}"
    said, moved, checked = (
        np.bincount(old.predicted[rows], None, len(classes))
        for rows in (slice(None), relabelled, relabelled & (sample.labels != UNLABELLED))
    )
    suspects = np.flatnonzero((2 * moved > said) & (checked < _LABELS_OF_A_CLASS)).tolist()
    for at in suspects:
        if is_too_many(
            int(moved[at]), int(said[at]), 0.5, _SIGNIFICANCE / len(suspects) / len(live)
        ):
            yield (
                f"It gives another label to {moved[at] / said[at]:.0%} of {these} that are now "
                f"{classes[at]!r}. Send feedback for {_LABELS_OF_A_CLASS} of those to show that it "
                "is right."
            )


def _risk(live: Sequence[Sample]) -> float:
    """All of one stream must simply keep to a limit. Each of several gets room for chance."""
    return 0.5 if len(live) == 1 else _SIGNIFICANCE / len(live)


def _drops_flags(sample: Sample, sources: int) -> bool:
    """More of them than the two heads' false flags can explain."""
    old, new, images = sample.old.flagged, sample.new.flagged, len(sample.labels)
    most_old = sample.old_head.validation.false_flag_interval[1]
    least_new = sample.new_head.validation.false_flag_interval[0]
    deviations = -ndtri(_SIGNIFICANCE / sources)
    noise, flags = deviations * math.sqrt((old != new).sum()), new.sum()
    return bool(
        old.sum() - flags > max(most_old - least_new, 0) * images + noise
        or (old & ~new).sum() > most_old * images + noise
        # On ordinary traffic, a flag that has gone blind shows only in this ratio.
        or flags + deviations * math.sqrt(flags + 1) < old.sum() * min(least_new / most_old, 1) / 2
    )


def _notes(
    tally: Tally, samples: Sequence[tuple[str, Sample]], vouched: Collection[str]
) -> Iterator[str]:
    if any(_drops_flags(sample, len(samples)) for _, sample in samples):
        yield (
            "It takes for usual much of what the serving version flags, as the labelled random "
            "sample that it was calibrated on allows. Drift alerts will end."
        )
    old, new = (each.reviews / max(tally.images, 1) for each in (tally.serving, tally.candidate))
    if new - old > _MORE_REVIEWS:
        yield f"It sends {new:.0%} of the images to review, against {old:.0%} now."
    labelled = sum(int((each.labels != UNLABELLED).sum()) for _, each in samples)
    if labelled < ENOUGH_LABELS and tally.changed_heads.keys() - set(vouched):
        yield f"With {labelled} labels, little is known of its accuracy."


def _head(key: str) -> str:
    return f"the head of {key!r}" if key else "the bundle's own head"


def _sentence(phrase: str) -> str:
    return f"{phrase[0].upper()}{phrase[1:]}."
