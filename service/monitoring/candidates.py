"""Whether to promote a candidate, by how it compares with the serving version on live images.

`models.comparison` says what is worse. This adds how much evidence each changed head needs.
docs/serving.md#the-verdict explains each rule.
"""

import asyncio
import math
from collections import OrderedDict, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import product
from typing import Literal, NamedTuple, get_args

import numpy as np
from prometheus_client.core import Metric
from prometheus_client.registry import Collector
from pydantic import BaseModel, Field
from scipy.special import ndtri

from ...models import comparison
from ...models.base.backbone import Ints
from ...models.bundle.manifest import Manifest
from ...models.comparison import NO_CLASS, UNLABELLED, Answers, Sample, TrialResult
from ...models.head.update import Trial
from ...models.predictor import Predictor
from ..base.errors import EngineDownError, NoCandidateError
from ..inference.guards import Guards, SourceKey
from ..inference.shadows import Compared, Comparison, Pair
from ..registry.catalog import Models
from ..registry.watcher import LoadedCandidate, Rollout
from .flagged.images import FlaggedImages
from .metrics import OTHER, SourceLabels, counter, gauge

Verdict = Literal["pass", "fail", "not_enough_traffic"]

_ENOUGH_IMAGES = 1000
_ENOUGH_LABELS = 100
_IMAGES_OF_A_SOURCE = 100
# A trial does not say which sources it was of, so one head for several must meet them live.
_IMAGES_OF_A_SHARED_HEAD = 200
_LABELS_OF_A_CLASS = 10
_SIGNIFICANCE = 0.01
_MOST_OTHER_LABELS = 0.05
_MOST_CONFIDENCE_GAIN = 0.1
_MORE_REVIEWS = 0.1
_MOST_REASONS = 10
# Feedback counts if it comes within so many images. Each takes about 300 bytes.
_REMEMBERED = 50_000
_MOST_OLDER_LABELS = 10_000
_MOST_EARLY_LABELS = 2000
# Of the sources with no head, the busiest are judged one by one, and the others together.
_MOST_SOURCES = 100
_ROLES = ("serving", "candidate")
_ANSWER = np.dtype(list(zip(Answers._fields, ("i4", "f8", "?", "?"), strict=True)))
# The source is the hash of its name.
_ROW = np.dtype([("answers", _ANSWER, 2), ("label", "i4"), ("has_taught", "?"), ("source", "i8")])
_LABELS = ("model", "version", "candidate")
_METRICS = (
    (gauge, "verdict", ["verdict"], "1 for this replica's verdict."),
    (counter, "images", [], "Live images that both versions scored."),
    (counter, "dropped", [], "Live images that were not compared."),
    (counter, "differences", ["field"], "Compared images on which the versions differ."),
    (counter, "flags", ["role"], "Compared images that a version flagged."),
    (counter, "reviews", ["role"], "Compared images that it sent to review."),
    (counter, "confidence", ["role"], "The sum of its confidences in them."),
    (gauge, "labelled_images", [], "Compared images with feedback."),
    (gauge, "correct_images", ["role"], "Labelled ones that it got right."),
    (gauge, "squared_error", ["role"], "The sum of its Brier scores on those."),
)


class VersionFigures(BaseModel):
    """On the compared images. A figure is null where there are none, or no labels."""

    version: str | None
    ood_rate: float | None = None
    review_rate: float | None = None
    mean_confidence: float | None = None
    accuracy: float | None = None
    ece: float | None = None


class Differences(BaseModel):
    """The shares of images on which the two versions differ."""

    labels: float | None
    flags: float | None
    decisions: float | None


class CandidateReport(BaseModel):
    model: str
    verdict: Verdict
    reasons: list[str] = Field(description="Why the verdict is not `pass`.")
    notes: list[str] = Field(description="What to know before promoting it, all the same.")
    share: float = Field(description="Of requests that the candidate answers; 0 for a shadow.")
    images: int = Field(description="That both versions have scored, on this replica.")
    dropped: int = Field(description="Images that were not compared, to spare the server.")
    labelled: int = Field(description="Compared images with feedback, which did not teach it.")
    serving: VersionFigures
    candidate: VersionFigures
    differences: Differences


class Tally:
    """Both versions' answers to the latest images, with their labels, and sums over all images.

    Classes are numbered in one list: the candidate's, and then those that it lacks.
    """

    def __init__(self, serving: Manifest, candidate: Manifest) -> None:
        self.changed_heads = comparison.changed_heads(serving, candidate)
        self._with_heads = {*serving.heads, *candidate.heads}
        old, new = (each.with_all_classes().classes for each in (serving, candidate))
        self.classes, of_old = comparison.shared_classes(new, old)
        self._of_serving: list[int] = of_old.tolist()
        self._by_name = {name: at for at, name in reversed(list(enumerate(self.classes)))}
        self.images = self.dropped = self.failed = 0
        sums = product(("flags", "reviews", "confidence"), _ROLES)
        differences = product(["differences"], Differences.model_fields)
        # By the name of the metric, and its label.
        self.sums: dict[tuple[str, str], float] = dict.fromkeys([*sums, *differences], 0)
        # A ring of the latest images, and behind it one of older images that have a label.
        self._rows = np.zeros(_REMEMBERED + _MOST_OLDER_LABELS, _ROW)
        self._sources = [""] * len(self._rows)
        self._ids: list[str | None] = [None] * len(self._rows)
        self._places: dict[str, int] = {}
        self._older = 0
        # Labels for images that are not here: the shadow may still be at work on them.
        self._early = OrderedDict[str, tuple[int | None, str | None]]()

    def __contains__(self, id: object) -> bool:
        return id in self._places

    def head_of(self, source: str | None) -> str:
        """The key that its heads have in `changed_heads`, if they have changed."""
        return source if source is not None and source in self._with_heads else ""

    def add(self, pair: Pair) -> None:
        old = pair.serving._replace(class_index=self._of_serving[pair.serving.class_index])
        new, sums, place = pair.candidate, self.sums, self.images % _REMEMBERED
        self.images += 1
        sums["differences", "labels"] += old.class_index != new.class_index
        sums["differences", "flags"] += old.is_flagged != new.is_flagged
        sums["differences", "decisions"] += old.decision != new.decision
        for role, answer in zip(_ROLES, (old, new), strict=True):
            sums["flags", role] += answer.is_flagged
            sums["reviews", role] += answer.decision == "review"
            sums["confidence", role] += answer.confidence
        if (leaving := self._ids[place]) and self._rows["label"][place] != UNLABELLED:
            later = _REMEMBERED + self._older % _MOST_OLDER_LABELS
            self._older += 1
            self._put(later, leaving, self._sources[place], self._rows[place])
            self._ids[place] = None
        answers = [(*each[:3], each.decision == "accept") for each in (old, new)]
        row = answers, UNLABELLED, pair.has_taught, hash(pair.source)
        self._put(place, pair.id, pair.source, row)
        if pair.id in self._early:
            self.label(pair.id, *self._early.pop(pair.id))

    def label(self, id: str, class_index: int | None, name: str | None) -> None:
        """None stands for none of the classes. A later label replaces an earlier one."""
        if (place := self._places.get(id)) is None:
            self._early[id] = class_index, name
            if len(self._early) > _MOST_EARLY_LABELS:
                self._early.popitem(last=False)
        elif not self._rows["has_taught"][place]:  # That one counts through the trial.
            # By index where that agrees with the name, since two classes may have one name.
            if class_index is None or self.classes[class_index : class_index + 1] != [name]:
                class_index = self._by_name.get(name or "", NO_CLASS)
            self._rows["label"][place] = class_index

    def unlabel(self, id: str) -> None:
        self._early.pop(id, None)
        if (place := self._places.get(id)) is not None:
            self._rows["label"][place] = UNLABELLED

    def labelled(self) -> tuple[Answers, Answers, Ints]:
        """The serving version's answers, the candidate's, and the labels."""
        places = self._filled()
        return self._answers(places[self._rows["label"][places] != UNLABELLED])

    def samples(self, stopped: Collection[str]) -> Iterator[tuple[str, Sample]]:
        """Each source's images, with the key of their heads in `changed_heads`."""
        places = self._filled()
        places = places[np.argsort(self._rows["source"][places], kind="stable")]
        hashes, starts, counts = np.unique(
            self._rows["source"][places], return_index=True, return_counts=True
        )
        is_alone = np.isin(hashes, list(map(hash, self._with_heads)))
        is_alone[np.argsort(np.where(is_alone, 0, -counts))[:_MOST_SOURCES]] = True
        groups: list[tuple[str | None, Ints]] = [
            (self._sources[places[start]], places[start : start + count])
            for start, count in zip(starts[is_alone], counts[is_alone], strict=True)
        ]
        groups.append((None, places[~np.repeat(is_alone, counts)]))
        for source, rows in groups:
            key = self.head_of(source)
            if len(rows) and (heads := self.changed_heads.get(key)):
                yield key, Sample(source, *heads, *self._answers(rows), source in stopped)

    def _filled(self) -> Ints:
        older = _REMEMBERED + np.arange(min(self._older, _MOST_OLDER_LABELS))
        return np.append(np.arange(min(self.images, _REMEMBERED)), older)

    def _answers(self, places: Ints) -> tuple[Answers, Answers, Ints]:
        both = self._rows["answers"]
        old, new = (Answers(*(both[name][places, at] for name in Answers._fields)) for at in (0, 1))
        return old, new, self._rows["label"][places]

    def _put(self, place: int, id: str, source: str, row: object) -> None:
        if leaving := self._ids[place]:
            self._places.pop(leaving, None)
        self._rows[place], self._sources[place], self._ids[place] = row, source, id
        self._places[id] = place


class Sources(NamedTuple):
    """What the server knows of the serving version's sources."""

    named: Collection[str] = ()
    stopped: Collection[str] = ()  # by the guard
    changed: Collection[str] = ()  # of those, the ones whose images have


class Judgement(NamedTuple):
    verdict: Verdict
    reasons: list[str]
    notes: list[str]


class _Head:
    """One that the candidate changes, and the evidence for it: its trial, and then live images."""

    def __init__(
        self, tally: Tally, key: str, trials: Mapping[str, Trial | None], sources: Sources
    ) -> None:
        old, new = tally.changed_heads[key]
        self.name = f"the head of {key!r}" if key else "the bundle's own head"
        self.is_shared = not key and any(name and not tally.head_of(name) for name in sources.named)
        # A stale candidate would answer a repaired source with a head that never saw it.
        self.is_calibrated = key in trials and comparison.has_random_sample(new)
        self.proof: TrialResult | None = None
        self.samples, self.images = list[Sample](), 0
        lost = [each.phrase for each in comparison.losses(key or None, old, new)]
        self.reasons, self.notes = [f"{each[0].upper()}{each[1:]}." for each in lost], list[str]()
        if (trial := trials.get(key)) is None or new.previous_head != old.version_of_head():
            return
        changed = key in map(tally.head_of, sources.changed)
        stopped = key in map(tally.head_of, sources.stopped)
        result = comparison.judge_trial(trial, old, new, has_changed=changed, is_stopped=stopped)
        labels = f"{len(trial.labels)} labels that made {self.name}"
        if result.faults and comparison.has_random_sample(new):
            self.reasons += [f"On the {labels}, {fault}." for fault in result.faults]
        elif result.doubt:
            self.is_calibrated &= comparison.only_recalibrates(trial, new)
            self.notes.append(f"The {labels} are no evidence, as {result.doubt}.")
        else:
            self.proof = result
            gains = [each for each in result.findings if each.figure == "accuracy" and each.gain]
            shown = filter(None, (*gains, comparison.nearly_worse(result.findings)))
            told = "".join(f"; {each.phrase}" for each in dict.fromkeys(shown))
            self.notes.append(f"On the {labels}, each held out, nothing is clearly worse{told}.")
            if result.caution:
                self.notes.append(f"Look at some of the {labels}, as {result.caution}.")

    def add(self, sample: Sample) -> None:
        if self.proof and self.proof.old_is_over_budget and not self.is_shared:
            sample = sample._replace(is_stopped=True)
        self.samples.append(sample)
        self.images += len(sample.labels)


def judge(tally: Tally, trials: Mapping[str, Trial | None], sources: Sources) -> Judgement:
    """`trials` are those of the candidate's heads, by source."""
    by_key = {key: _Head(tally, key, trials, sources) for key in tally.changed_heads}
    for key, sample in tally.samples(sources.stopped):
        by_key[key].add(sample)
    heads = by_key.values()
    reasons = [reason for head in heads for reason in head.reasons]
    notes = [note for head in heads for note in head.notes]
    live = [sample for head in heads for sample in head.samples]
    if not (waiting := list(_missing_traffic(heads, tally.images))):
        findings = comparison.worse(comparison.compare(live, tally.classes))
        reasons += [f"On {each.images} live images, {each.phrase}." for each in findings]
        for head in heads:
            own = head.samples
            if head.proof:  # It vouches for the source that it was of.
                own = [each for each in own if head.is_shared and not each.is_stopped]
            found = [reason for each in own for reason in _unproven(tally, head, each, live)]
            if len(own) > 1 and not found:  # Many small sources show together what none does alone.
                found = _unproven(tally, head, whole := comparison.pooled(own), [whole])
            reasons += found
    if len(reasons) > _MOST_REASONS:
        reasons[_MOST_REASONS:] = [f"There are {len(reasons) - _MOST_REASONS} more."]
    if reasons:
        return Judgement("fail", reasons, notes)
    if waiting:
        return Judgement("not_enough_traffic", waiting[:_MOST_REASONS], notes)
    return Judgement("pass", [], [*notes, *_notes(tally, live, all(each.proof for each in heads))])


def _missing_traffic(heads: Collection[_Head], compared: int) -> Iterator[str]:
    unproven = [head.images for head in heads if not head.proof]
    if unproven and (images := sum(unproven)) < _ENOUGH_IMAGES:
        whose = "" if images == compared else " on the heads that need it"
        yield f"{images} images have been compared{whose}, and it takes {_ENOUGH_IMAGES}."
        return
    for head in heads:
        least = _IMAGES_OF_A_SHARED_HEAD * head.is_shared if head.proof else _IMAGES_OF_A_SOURCE
        if head.images < least:
            yield f"{head.images} images have been compared on {head.name}, and it takes {least}."


def _unproven(tally: Tally, head: _Head, sample: Sample, live: Sequence[Sample]) -> Iterator[str]:
    """Changes that may be right, which only labels could show."""
    old, new, images = sample.old, sample.new, len(sample.labels)
    these = f"the images of {sample.source!r}" if sample.source else "the images"
    if not head.is_calibrated and _drops_flags(sample, len(live)):
        yield (
            f"It flags {new.flagged.mean():.1%} of {these}, and the serving version "
            f"{old.flagged.mean():.1%}. It takes for usual {np.mean(~new.flagged[old.flagged]):.0%}"
            " of what that one flags, so a drift alert would end with nothing mended. Update or "
            "recalibrate it on a labelled random sample of the traffic (serve --sample-rate)."
        )
    # Each source needs its share of the labels, and at least a few.
    share = images / sum(len(each.labels) for each in live)
    wanted = max(math.ceil(_ENOUGH_LABELS * share / 2), _LABELS_OF_A_CLASS)
    named = sum(int((each.labels >= 0).sum()) for each in live)
    relabelled = old.predicted != new.predicted
    if named < _ENOUGH_LABELS or (sample.labels >= 0).sum() < wanted:
        wanted = _ENOUGH_LABELS if named < _ENOUGH_LABELS else wanted
        remedy = f"Send feedback for {wanted} of these images to show that it is right."
        # On a source that is as it was, a repair can mend no more than the old head gets wrong.
        mended = (1 - sample.old_head.validation.after.accuracy) * bool(head.proof)
        allowed = min(_MOST_OTHER_LABELS + mended, 1)
        # All of one stream must simply keep to a limit. Each of several gets room for chance.
        risk = 0.5 if len(live) == 1 else _SIGNIFICANCE / len(live)
        if comparison.is_too_many(int(relabelled.sum()), images, allowed, risk):
            yield f"It gives another label to {relabelled.mean():.0%} of {these}. {remedy}"
            return
        gain = float(np.mean(new.confidence - old.confidence))
        if (
            gain > _MOST_CONFIDENCE_GAIN
            and images >= _IMAGES_OF_A_SOURCE
            and not head.is_calibrated
        ):
            yield f"Its confidence in {these} is higher by {gain:.2f} on average. {remedy}"
    said, moved, checked = (
        np.bincount(old.predicted[rows], None, len(tally.classes))
        for rows in (slice(None), relabelled, relabelled & (sample.labels != UNLABELLED))
    )
    suspects = np.flatnonzero((2 * moved > said) & (checked < _LABELS_OF_A_CLASS)).tolist()
    for at in suspects:
        risk = _SIGNIFICANCE / len(suspects) / len(live)
        if comparison.is_too_many(int(moved[at]), int(said[at]), 0.5, risk):
            yield (
                f"It gives another label to {moved[at] / said[at]:.0%} of {these} that are now "
                f"{tally.classes[at]!r}. Send feedback for {_LABELS_OF_A_CLASS} of those to show "
                "that it is right."
            )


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


def _notes(tally: Tally, live: Sequence[Sample], is_proven: bool) -> Iterator[str]:
    if any(_drops_flags(sample, len(live)) for sample in live):
        yield (
            "It takes for usual much of what the serving version flags, as the labelled random "
            "sample that it was calibrated on allows. Drift alerts will end."
        )
    old, new = (tally.sums["reviews", role] / max(tally.images, 1) for role in _ROLES)
    if new - old > _MORE_REVIEWS:
        yield f"It sends {new:.0%} of the images to review, against {old:.0%} now."
    labelled = sum(int((each.labels != UNLABELLED).sum()) for each in live)
    if labelled < _ENOUGH_LABELS and not is_proven:
        yield f"With {labelled} labels, little is known of its accuracy."


class CandidateMonitor(Collector):
    """Used from the event loop only. A tally starts again when either version changes."""

    def __init__(
        self, models: Models, guards: Guards, sources: SourceLabels, flagged: FlaggedImages
    ) -> None:
        self._models, self._guards, self._sources, self._flagged = models, guards, sources, flagged
        self._tallies: dict[Compared, Tally] = {}
        self._reading: asyncio.Task[None] | None = None

    def compare(self, compared: Compared, pair: Comparison) -> None:
        if tally := self._tallies.get(compared) or self._follow_models().get(compared):
            if isinstance(pair, Pair):
                tally.add(pair)
            elif pair == "failed":
                tally.failed += 1
            else:
                tally.dropped += 1

    def label(self, id: str, class_index: int | None, name: str | None) -> None:
        """None stands for none of the classes."""
        for tally in self._tallies.values():
            tally.label(id, class_index, name)

    def unlabel(self, id: str) -> None:
        for tally in self._tallies.values():
            tally.unlabel(id)

    async def read_stored_labels(self) -> None:
        """Take in what other replicas have labelled, corrected or taken back."""
        for tally in list(self._tallies.values()):
            for id, label in (await self._flagged.stored_labels(tally)).items():
                if label:
                    tally.label(id, label.class_index, label.name)
                else:
                    tally.unlabel(id)

    def report(self, rollout: Rollout) -> CandidateReport:
        serving, on_trial = rollout.serving, rollout.candidate
        if not (serving and on_trial):
            raise NoCandidateError(
                f"The model {rollout.name!r} has no candidate on this server. Bring one in with "
                "`laplace-serve release`, and allow a few seconds."
            )
        compared = Compared(rollout.name, serving.version, on_trial.version or "")
        tally = self._follow_models().get(compared) or Tally(serving.manifest, serving.manifest)
        old, new, labels = tally.labelled()

        def mean(name: str, of: str) -> float | None:
            return _share(tally.sums[name, of], tally.images)

        def figures(role: str, version: str | None, predictor: Predictor | None) -> VersionFigures:
            answers = old if role == "serving" else new
            correct = answers.predicted == labels
            decides = predictor and predictor.manifest.settings.max_error
            return VersionFigures(
                version=version,
                ood_rate=mean("flags", role),
                review_rate=mean("reviews", role) if decides else None,
                mean_confidence=mean("confidence", role),
                accuracy=_share(correct.sum(), len(labels)),
                ece=_share(comparison.ece_terms(answers.confidence, correct).sum(), len(labels)),
            )

        return CandidateReport(
            model=rollout.name,
            **self._judge(tally, serving, on_trial)._asdict(),
            share=on_trial.share,
            images=tally.images,
            dropped=tally.dropped,
            labelled=len(labels),
            serving=figures("serving", serving.version, serving),
            candidate=figures("candidate", on_trial.version, on_trial.predictor),
            differences=Differences(
                **{f: mean("differences", f) for f in Differences.model_fields}
            ),
        )

    def collect(self) -> Iterator[Metric]:
        if (tallies := self._follow_models()) and (not self._reading or self._reading.done()):
            # For the next scrape, since this one must not wait for a disk.
            self._reading = asyncio.create_task(self.read_stored_labels())
        values = defaultdict[str, dict[tuple[str, ...], float]](dict)
        for rollout in self._models.rollouts():
            if rollout.serving and rollout.candidate:
                key = rollout.name, rollout.serving.version, rollout.candidate.version or ""
                verdict = self.report(rollout).verdict
                values["verdict"] |= {(*key, each): each == verdict for each in get_args(Verdict)}
        for key, tally in tallies.items():
            old, new, labels = tally.labelled()
            values["images"][key], values["dropped"][key] = tally.images, tally.dropped
            values["labelled_images"][key] = len(labels)
            for (name, of), value in tally.sums.items():
                values[name][*key, of] = value
            for role, answers in zip(_ROLES, (old, new), strict=True):
                correct = answers.predicted == labels
                values["correct_images"][*key, role] = correct.sum()
                values["squared_error"][*key, role] = np.square(answers.confidence - correct).sum()
        for kind, name, more_labels, help in _METRICS:
            yield kind(f"candidate_{name}", help, (*_LABELS, *more_labels), values[name])

    def _judge(self, tally: Tally, serving: Predictor, on_trial: LoadedCandidate) -> Judgement:
        if on_trial.error:
            error = self._models.public(on_trial.error)
            return Judgement("fail", [f"It does not load. {error}"], [])
        if (candidate := on_trial.predictor) is None:
            return Judgement("not_enough_traffic", ["It is still being loaded."], [])
        if self._models.health.is_down(candidate):
            return Judgement("fail", [str(EngineDownError(candidate))], [])
        if tally.failed >= max(10, tally.images / 100):
            reason = f"It failed on {tally.failed} images. The server's log may have the cause."
            return Judgement("fail", [reason], [])
        stopped = self._guards.doubts(serving)
        changed = [s for s in stopped if self._guards.changed_since(SourceKey.of(serving, s))]
        named = {*self._sources.labels, *stopped} - {OTHER}
        heads = {"": candidate.head} | dict(candidate.source_heads)
        trials = {source: head.trial for source, head in heads.items()}
        return judge(tally, trials, Sources(named, stopped, changed))

    def _follow_models(self) -> dict[Compared, Tally]:
        earlier, self._tallies = self._tallies, {}
        for rollout in self._models.rollouts():
            serving, on_trial = rollout.serving, rollout.candidate
            if serving and on_trial and (candidate := on_trial.predictor):
                key = Compared(rollout.name, serving.version, candidate.version)
                self._tallies[key] = earlier.get(key) or Tally(serving.manifest, candidate.manifest)
        return self._tallies


def _share(part: float, whole: int) -> float | None:
    return float(part / whole) if whole else None
