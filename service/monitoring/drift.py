"""Whether live traffic has changed, how, and what that costs in accuracy.

Corrects the accuracy that is estimated with no labels, by the labels on the random sample.

Labels come late, so they are not of the window's images. They measure how far off the estimate was
on their own images, and that bias is taken to last until the source's images change.

The verdict on a window of traffic, and on the guard's state now.

Each head's recent live traffic, and the gauges that Prometheus's drift rules read.

The versions that share a head share its window, so a new head for one source restarts no other's.
"""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial
from typing import Literal, NamedTuple, Self, get_args

import numpy as np
from prometheus_client.core import Metric
from prometheus_client.registry import Collector
from pydantic import BaseModel, Field

from ...models.base.arguments import UNNAMED
from ...models.base.backbone import Ints
from ...models.base.choices import GuardState, Reason
from ...models.head.accuracy import FEWEST_IMAGES, AccuracyEstimator, Estimate, Terms
from ...models.predictor import Predictor
from ...models.results import read_id
from ..base.settings import Settings
from ..inference.guards import Doubt, Guards, SourceKey
from ..inference.items import Scored
from ..registry.catalog import Models
from .drift_window import (
    WINDOW_SECONDS,
    ClassMix,
    ClassWindow,
    Counts,
    Histories,
    Recent,
    UsualMix,
    Window,
    flag_limit,
    rate_bound,
    source_shares,
)
from .flagged.records import Entry
from .metrics import HEAD, OTHER, VERSION, SourceLabels, gauge

NEWEST_LABELS = 300
# The share of a difference between two estimates that may be their own error.
_SLOPE_ERROR = 0.5


class Correction(NamedTuple):
    shift: float
    margin: float  # the half-width of the corrected interval
    images: int  # of the window, that it holds for
    labels: int


def correction(
    now: Estimate, then: float, right: Sequence[bool | None], images: int, bursts: Sequence[float]
) -> Correction:
    """`then` is the estimate for the sampled images, and `right` None for those with no label.

    `bursts` is how many images count as one draw: in the sample, and in the window.
    """
    known = [each for each in right if each is not None]
    accuracy, draws = sum(known) / len(known), len(known) / bursts[0]
    smoothed = (accuracy * draws + 2) / (draws + 4)
    spread, bias = smoothed * (1 - smoothed), accuracy - then
    noise = spread / draws + (_SLOPE_ERROR * (now["value"] - then)) ** 2
    # Where the labels refute the estimate's own interval, they say how far off it may be.
    prior = max((_margin(now) / 2) ** 2, bias**2 - noise)
    weight = prior / (prior + noise)
    margin = 2 * math.sqrt(weight * (noise + spread * bursts[1] / images))
    unknown = 1 - len(known) / len(right)
    return Correction(weight * bias, margin + weight * unknown, images, len(known))


def corrected(estimate: Estimate, images: int, corrections: Sequence[Correction]) -> Estimate:
    """Each correction moves its own share of the window's `images`."""
    rest = 1 - sum(each.images for each in corrections) / images
    shift = sum(each.images * each.shift for each in corrections) / images
    margin = sum(each.images * each.margin for each in corrections) / images
    below = margin + rest * (estimate["value"] - estimate["low"])
    above = margin + rest * (estimate["high"] - estimate["value"])
    value = min(max(estimate["value"] + shift, 0.0), 1.0)
    return {"value": value, "low": max(value - below, 0.0), "high": min(value + above, 1.0)}


def _margin(estimate: Estimate) -> float:
    return max(estimate["high"] - estimate["value"], estimate["value"] - estimate["low"])


GUARD_STATES: tuple[GuardState, ...] = get_args(GuardState)  # from the best
UNKNOWN_ACCURACY = Estimate(value=0.5, low=0, high=1)


class Baseline(NamedTuple):
    """What one head's traffic is judged against."""

    bound: float
    estimator: AccuracyEstimator | None = None


# Some traffic, in a part for each head that answered.
Parts = Sequence[tuple[Counts, Baseline]]


@dataclass
class Findings:
    """What is known of a source, or of all together, beside the counts of its window."""

    doubt: Doubt | None = None
    class_mix: ClassMix | None = None
    corrections: list[Correction] = field(default_factory=list)


class DriftVerdict(BaseModel):
    verdict: Literal["drift", "no_drift", "not_enough_traffic"] = Field(
        description="`drift`: the guard has tripped, or `ood_rate` is over its limit. "
        "It passes over the guard of a source that has been silent for a day. "
        "`not_enough_traffic`: even a flag on every image could be chance."
    )
    guard: GuardState = Field(description="Now, whatever the window. A model's is its worst.")
    guard_since: datetime | None = Field(description="Null while it is `trusted`.")
    images: int
    flags: int
    ood_rate: float | None = Field(description="Flags per image; null with no images.")
    ood_rate_limit: float | None = Field(description="A higher `ood_rate` is drift.")
    false_flag_rate_bound: float = Field(description="What the limit falls to at high volume.")
    ood_reasons: dict[Reason, int] = Field(
        description="Flagged images by reason, the commonest first. An image may have several."
    )
    class_mix: ClassMix | None = Field(description="Null for a bundle of format 1 or 2.")
    estimated_accuracy: Estimate | None = Field(
        description="Without labels, null with too few images or for a bundle with no estimator."
    )
    labels_used: int = Field(description="Labels of the random sample in that estimate.")

    @classmethod
    def of(cls, parts: Parts, found: Findings, burst: float, shares: int = 1) -> Self:
        counts = Counts()
        for each, _ in parts:
            counts += each
        images, flags, doubt = counts.images, counts.flags, found.doubt
        # A sum of binomials with several rates varies less than one with their mean.
        bound = parts[0][1].bound
        bound += sum(each.images * (own.bound - bound) for each, own in parts) / max(images, 1)
        allowance = found.class_mix.ood_rate_allowance if found.class_mix else 0
        limit = float(flag_limit(images, min(bound + allowance, 1), burst=burst, shares=shares))
        calm = "no_drift" if limit < images else "not_enough_traffic"
        accuracy = _with_labels(parts, images, burst, found.corrections)
        return cls(
            verdict="drift" if (doubt and not doubt.is_silent) or flags > limit else calm,
            guard=doubt.state if doubt else "trusted",
            guard_since=datetime.fromtimestamp(doubt.since, UTC) if doubt else None,
            images=images,
            flags=flags,
            ood_rate=flags / images if images else None,
            ood_rate_limit=limit / images if images else None,
            false_flag_rate_bound=bound,
            ood_reasons=dict(counts.reasons.most_common()),
            class_mix=found.class_mix,
            estimated_accuracy=accuracy,
            labels_used=sum(each.labels for each in found.corrections) if accuracy else 0,
        )


class DriftReport(DriftVerdict):
    model: str
    version: str
    window_seconds: int
    false_flag_rate: float
    sources_in_doubt: int = Field(description="Also those that `sources` does not list.")
    sources: dict[str, DriftVerdict] = Field(
        description="Each named source that is in the window or in doubt."
    )


def judge(
    by_source: dict[str, Counts],
    baselines: Mapping[str, Baseline],
    burst: float,
    findings: Mapping[str | None, Findings] | None = None,
) -> tuple[DriftVerdict, dict[str, DriftVerdict]]:
    """All traffic together, whose `findings` are under None, and each named source.

    `baselines` are by the source of each head. The bundle's own has no name.
    """
    findings = findings or {}

    def verdict(name: str | None, traffic: dict[str, Counts], shares: int = 1) -> DriftVerdict:
        by_head = defaultdict[str, Counts](Counts)
        for source, counts in traffic.items():
            by_head[source if source in baselines else UNNAMED] += counts
        parts = [(counts, baselines[head]) for head, counts in by_head.items()]
        return DriftVerdict.of(parts, findings.get(name, Findings()), burst, shares)

    shares = source_shares(max(sum(map(bool, by_source)), 1))
    named = sorted(filter(None, {*by_source, *findings}))
    sources = {name: verdict(name, {name: by_source.get(name, Counts())}, shares) for name in named}
    return verdict(None, {UNNAMED: Counts()} | by_source), sources


def urgency(doubt: Doubt) -> tuple[bool, int, float]:
    """Sorts the worst state first, within it the oldest, and silent sources last."""
    return doubt.is_silent, -GUARD_STATES.index(doubt.state), doubt.since


def worst(doubts: Mapping[str, Doubt]) -> Doubt | None:
    """The model's. A silent source shows in `sources` alone, unless it has no name to show by."""
    heard = (doubt for name, doubt in doubts.items() if not (name and doubt.is_silent))
    return min(heard, key=urgency, default=None)


def estimate(parts: Parts, burst: float) -> Estimate | None:
    able = [(counts, own.estimator) for counts, own in parts if own.estimator and counts.images]
    images = [counts.images for counts, _ in able]
    draws = int(sum(images) / burst)  # A run of similar images says no more than one of them.
    if draws < FEWEST_IMAGES:
        return None
    terms = [
        # Among a head's few images, chance alone crowds the classes.
        estimator.terms(
            counts.squared_confidence / counts.images,
            counts.classes if counts.images / burst >= FEWEST_IMAGES else {},
        )
        for counts, estimator in able
    ]
    return Terms(*(np.divide(images, sum(images)) @ terms).tolist()).estimate(draws)


def rough_estimate(parts: Parts, burst: float) -> Estimate:
    """Also for too few images or no estimator, with an interval that then says nothing."""
    if found := estimate(parts, burst):
        return found
    as_if_many = estimate(parts, burst=0.001) or UNKNOWN_ACCURACY
    return Estimate(value=as_if_many["value"], low=0, high=1)


def _with_labels(
    parts: Parts, images: int, burst: float, corrections: Sequence[Correction]
) -> Estimate | None:
    alone = estimate(parts, burst)
    if not corrections or not (alone or sum(c.images for c in corrections) == images):
        return alone
    return corrected(rough_estimate(parts, burst), images, corrections)


_LISTED_DOUBTS = 1000


@dataclass(slots=True)
class _Period:
    """The time since a source's images last changed, or became usual again."""

    changed_since: float
    start: float
    images: int = 0


@dataclass
class _Traffic:
    """What one head has answered, by the label of the source."""

    classes: defaultdict[str, ClassWindow]
    window: Window = field(default_factory=Window)
    periods: dict[str, _Period] = field(default_factory=dict)


class _Head(NamedTuple):
    version: str
    baseline: Baseline
    usual_mix: UsualMix | None
    live: _Traffic
    pinned: _Traffic  # of one version, while another serves with this head


@dataclass
class _Watched:
    """One version."""

    heads: dict[str, _Head]  # by source. The bundle's own has no name.
    class_count: int
    # The heads that serve in another version, whose alerts its pinned images must not start.
    serving_elsewhere: Collection[str] = ()
    answered_at: float = -math.inf

    def head(self, label: str) -> _Head:
        return self.heads.get(label) or self.heads[UNNAMED]

    def traffic(self, label: str) -> _Traffic:
        head = self.head(label)
        return head.pinned if head.version in self.serving_elsewhere else head.live

    def by_source(self, seconds: int) -> dict[str, Counts]:
        """Less what the bundle's own head answered for a source before that had one."""
        return {
            label: counts
            for name, head in self.heads.items()
            for label, counts in self.traffic(name).window.by_source(seconds).items()
            if self.head(label) is head
        }

    def class_mixes(
        self, seconds: int, names: Iterable[str | None], burst: float
    ) -> dict[str | None, ClassMix]:
        """None names all sources together."""
        nothing, total, flags = np.zeros(1, int), np.zeros(self.class_count, int), 0
        seen: dict[str | None, tuple[UsualMix | None, Ints, int]] = {}
        images = Counter[UsualMix | None]()
        for source, counts in self.by_source(seconds).items():
            usual, found = self.head(source).usual_mix, self.traffic(source).classes[source]
            own = found.counts(seconds)
            seen[source] = usual, np.pad(own, (0, self.class_count - len(own))), counts.flags
            total, flags = total + seen[source][1], flags + counts.flags
            images[usual] += counts.images
        if images:
            parts = [(usual, count) for usual, count in images.items() if usual]
            seen[None] = UsualMix.blend(parts) if len(parts) == len(images) else None, total, flags
        mixes = {}
        for name in names:
            usual, classes, flags = seen.get(name) or (
                self.head(name or UNNAMED).usual_mix,
                nothing,
                0,
            )
            if usual:
                mixes[name] = usual.compare(classes, flags, burst)
        return mixes


class DriftMonitor(Collector):
    """Used from the event loop only."""

    def __init__(
        self,
        settings: Settings,
        models: Models,
        guards: Guards,
        sources: SourceLabels,
        versions_with_metrics: Callable[[], Collection[tuple[str, str]]],
        fair_sample: Callable[[str], Sequence[Entry]],
    ) -> None:
        self._burst, self._margin = settings.drift_burst, settings.drift_margin
        self._sample_rate, self._fair_sample = settings.sample_rate, fair_sample
        self._models, self._guards = models, guards
        self._sources, self._versions = sources, versions_with_metrics
        self._watched: dict[tuple[str, str], _Watched] = {}
        self._started = time.time()
        self.histories = defaultdict[str, Histories](Histories)  # by model

    def observe(self, predictor: Predictor, batch: Sequence[Scored]) -> None:
        watched = self._watch(predictor)
        # A candidate's window is to become the serving one.
        counted = ("live",) if predictor in self._models.candidates() else ("live", "pinned")
        images = [(self._sources.label(i.source), i) for i in batch if i.traffic in counted]
        for label, image in images:
            traffic = watched.traffic(label)
            traffic.window.add(
                label,
                flagged=image.is_flagged,
                confidence=image.confidence,
                class_index=image.class_index,
                reasons=image.reasons,
            )
            traffic.classes[label].add(image.class_index)
        if images:
            watched.answered_at = time.monotonic()
            if predictor in self._models:
                self._remember(predictor, [image for _, image in images])
        if self._sample_rate:
            for source, count in Counter(label for label, _ in images if label != OTHER).items():
                self._period(predictor, source).images += count

    def report(self, predictor: Predictor, seconds: int) -> DriftReport:
        watched, doubts = self._watch(predictor), self._guards.doubts(predictor)
        by_source = watched.by_source(seconds)
        most_urgent = sorted(doubts.items(), key=lambda each: urgency(each[1]))
        listed: dict[str | None, Doubt | None] = {
            **dict.fromkeys(by_source),
            **dict(most_urgent[:_LISTED_DOUBTS]),
            **self._by_label(doubts),
            None: worst(doubts),
        }
        mixes = watched.class_mixes(seconds, listed, self._burst)
        findings = {name: Findings(doubt, mixes.get(name)) for name, doubt in listed.items()}
        for source, each in self._corrections(predictor, by_source):
            findings[source].corrections.append(each)
            findings[None].corrections.append(each)
        baselines = {source: head.baseline for source, head in watched.heads.items()}
        overall, sources = judge(by_source, baselines, self._burst, findings)
        return DriftReport(
            **overall.model_dump(),
            model=predictor.name,
            version=predictor.version,
            window_seconds=seconds,
            false_flag_rate=predictor.false_flag_rate,
            sources_in_doubt=len(doubts),
            sources=sources,
        )

    def recent(self, predictor: Predictor, source: str) -> Recent | None:
        """Since its images or its head last changed, and for a week at most."""
        history = self.histories[predictor.name].get(source)
        return history and history.recent(self._state(predictor, source))

    def baseline(self, predictor: Predictor, source: str) -> Baseline:
        return self._watch(predictor).head(source).baseline

    def collect(self) -> Iterator[Metric]:
        states, silent, mixes = {}, {}, {}
        for predictor in (*self._models, *self._models.candidates()):
            key = predictor.name, predictor.version
            is_serving = predictor in self._models
            watched = self._watch(predictor)
            if not (is_serving or time.monotonic() - watched.answered_at < WINDOW_SECONDS):
                continue  # A shadow answers nobody, and must not repeat the serving one's alerts.
            states |= {(*key, label): 0 for label in self._sources.labels}
            for label, doubt in self._by_label(self._guards.doubts(predictor)).items():
                states[*key, label] = GUARD_STATES.index(doubt.state)
                silent[*key, label] = doubt.is_silent
            names = None, *filter(None, self._sources.labels)
            for source, mix in watched.class_mixes(WINDOW_SECONDS, names, self._burst).items():
                mixes[*key, "source" if source else "model", source or UNNAMED] = mix
        yield gauge(
            "guard_state",
            "0 for trusted, 1 for source_changed and 2 for errors_over_budget.",
            (*VERSION, "source"),
            states,
        )
        yield gauge(
            "guard_silent",
            "1 for a source in doubt that has sent nothing for a day. The alerts pass over it.",
            (*VERSION, "source"),
            dict.fromkeys(states, 0) | silent,
        )
        yield gauge(
            "class_mix_changed",
            "1 if the last five minutes' predicted classes are mixed unlike the validation set's.",
            (*VERSION, "scope", "source"),
            {key: mix.changed for key, mix in mixes.items()},
        )
        yield gauge(
            "class_mix_allowance",
            "What a changed class mix adds to false_flag_rate_bound.",
            (*VERSION, "scope", "source"),
            {key: mix.ood_rate_allowance for key, mix in mixes.items()},
        )
        yield gauge(
            "false_flag_rate_bound",
            "The highest false-flag rate that the calibration set explains, plus --drift-margin.",
            HEAD,
            {
                (*key, source): head.baseline.bound
                for key, each in self._watched.items()
                for source, head in each.heads.items()
            },
        )
        yield gauge(
            "drift_burst_images",
            "Images that the drift rules count as one draw: --drift-burst.",
            VERSION,
            dict.fromkeys(self._watched, self._burst),
        )

    def _remember(self, predictor: Predictor, images: Sequence[Scored]) -> None:
        by_source = defaultdict[str, list[Scored]](list)
        for image in images:
            by_source[image.source].append(image)
        for source, own in by_source.items():
            self.histories[predictor.name].add(source, own, self._state(predictor, source))

    def _state(self, predictor: Predictor, source: str) -> tuple[str, float]:
        key = SourceKey.of(predictor, source)
        return key.head, self._guards.changed_since(key)

    def _by_label(self, doubts: dict[str, Doubt]) -> dict[str, Doubt]:
        """`other` has the worst of those past the cap."""
        found: dict[str, Doubt] = {}
        for source, doubt in doubts.items():
            label = self._sources.label(source)
            found[label] = min(doubt, found.get(label, doubt), key=urgency)
        return found

    def _period(self, predictor: Predictor, source: str) -> _Period:
        since = self._guards.changed_since(SourceKey.of(predictor, source))
        periods = self._watch(predictor).traffic(source).periods
        if source not in periods:
            # Before this server started, a source that is trusted now may have been in doubt.
            periods[source] = _Period(since, since or self._started)
        elif periods[source].changed_since != since:
            periods[source] = _Period(since, since or time.time())
        return periods[source]

    def _corrections(
        self, predictor: Predictor, by_source: dict[str, Counts]
    ) -> Iterator[tuple[str, Correction]]:
        watched = self._watch(predictor)
        periods = {source: watched.traffic(source).periods.get(source) for source in by_source}
        samples = defaultdict[str, list[Entry]](list)
        for entry in self._fair_sample(predictor.name):
            period = periods.get(entry.source)
            is_present = period and entry.time >= period.start
            if is_present and entry.head == predictor.head_version(entry.source):
                samples[entry.source].append(entry)
        for source, sample in samples.items():
            used = sample[-NEWEST_LABELS:]
            known = [read_id(entry.id) for entry in used if entry.label]
            if not (known and (period := periods[source])):
                continue
            rate = sum(entry.sample_rate for entry in used) / len(used)
            bursts = 1 + (self._burst - 1) * rate, self._burst
            labelled = Counts(len(known), 0, sum(each.confidence**2 for each in known if each))
            labelled.classes.update(each.class_index for each in known if each)
            baseline = watched.head(source).baseline
            now = rough_estimate([(by_source[source], baseline)], self._burst)
            then = rough_estimate([(labelled, baseline)], 1)["value"]
            images = min(period.images, by_source[source].images)
            yield source, correction(now, then, [entry.is_right for entry in used], images, bursts)

    def _watch(self, predictor: Predictor) -> _Watched:
        labels = (predictor.name, predictor.version)
        if labels not in self._watched:
            kept = {*self._versions(), *self._models.loaded()}
            self._watched = {key: each for key, each in self._watched.items() if key in kept}
            for gone in self.histories.keys() - {name for name, _ in kept}:
                del self.histories[gone]
            self._sources.add_heads(predictor.source_heads)
            classes = predictor.manifest.with_all_classes().classes
            names = UNNAMED, *predictor.source_heads
            heads = {name: self._head(predictor, name, classes) for name in names}
            self._watched[labels] = _Watched(heads, len(classes))
        watched = self._watched[labels]
        live = (*self._models, *self._models.candidates())
        others = () if predictor in live else [each for each in live if each.name == predictor.name]
        watched.serving_elsewhere = {head for each in others for head in each.head_versions}
        return watched

    def _head(self, predictor: Predictor, source: str, all_classes: Sequence[str]) -> _Head:
        view, version = predictor.for_source(source), predictor.head_version(source)
        reference, rate = view.head.flag.reference, view.false_flag_rate
        bound = min(rate_bound(reference.group_sizes, rate) + self._margin, 1)
        usual_mix = None if reference.predicted is None else UsualMix(reference, all_classes, rate)
        new_window = partial(ClassWindow, len(view.classes))
        live, pinned = _Traffic(defaultdict(new_window)), _Traffic(defaultdict(new_window))
        for (name, _), other in self._watched.items():
            if name == predictor.name and other.head(source).version == version:
                live = other.head(source).live
        baseline = Baseline(bound, view.manifest.accuracy_estimator)
        return _Head(version, baseline, usual_mix, live, pinned)
