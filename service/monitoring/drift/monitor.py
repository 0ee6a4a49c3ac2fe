"""Each head's recent live traffic, and the gauges that Prometheus's drift rules read.

The versions that share a head share its window, so a new head for one source restarts no other's.
"""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from ....models.base.arrays import Ints
from ....models.base.source_names import UNNAMED
from ....models.prediction_ids import read_id
from ....models.predictor import Predictor
from ...base.settings import Settings
from ...inference.guards import Doubt, Guards, SourceKey
from ...inference.observations import Scored
from ...registry.catalog import Models
from ..flagged.records import Entry
from ..metrics.families import HEAD, VERSION, gauge
from ..source_labels import OTHER, SourceLabels
from .class_mix import ClassMix, ClassWindow, UsualMix
from .formula import WINDOW_SECONDS, rate_bound
from .history import Histories, Recent
from .labelled import NEWEST_LABELS, Correction, correction
from .report import (
    GUARD_STATES,
    Baseline,
    DriftReport,
    Findings,
    judge,
    rough_estimate,
    urgency,
    worst,
)
from .window import Counts, Window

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
