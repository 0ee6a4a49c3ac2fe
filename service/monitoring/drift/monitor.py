"""Each version's recent live traffic, and the gauges that Prometheus's drift rules read."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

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
from ..metrics.families import VERSION, gauge
from ..source_labels import OTHER, SourceLabels
from .class_mix import ClassMix, ClassWindow, UsualMix
from .formula import WINDOW_SECONDS, rate_bound
from .labelled import NEWEST_LABELS, Correction, correction, labelled_throughout
from .report import GUARD_STATES, DriftReport, Findings, judge, rough_estimate, urgency, worst
from .window import Counts, Window

_LISTED_DOUBTS = 1000

# Images of the random sample, and whether each was right: None with no label.
Sampled = Sequence[tuple[Entry, bool | None]]


@dataclass(slots=True)
class _Period:
    """The time since a source's images last changed, or became usual again."""

    changed_since: float
    start: float
    images: int = 0


@dataclass
class _Watched:
    bound: float
    usual_mix: UsualMix | None
    classes: defaultdict[str, ClassWindow]
    window: Window = field(default_factory=Window)
    periods: dict[str, _Period] = field(default_factory=dict)

    def class_mixes(
        self, seconds: int, names: Iterable[str | None], burst: float
    ) -> dict[str | None, ClassMix]:
        """None names all sources together."""
        if (usual := self.usual_mix) is None:
            return {}
        seen: dict[str | None, tuple[Ints, int]] = {
            source: (self.classes[source].counts(seconds), counts.flags)
            for source, counts in self.window.by_source(seconds).items()
        }
        nothing = np.zeros(1, int)
        seen[None] = sum((c for c, _ in seen.values()), nothing), sum(f for _, f in seen.values())
        return {name: usual.compare(*seen.get(name, (nothing, 0)), burst) for name in names}


class DriftMonitor(Collector):
    """Used from the event loop only."""

    def __init__(
        self,
        settings: Settings,
        models: Models,
        guards: Guards,
        sources: SourceLabels,
        versions_with_metrics: Callable[[], Collection[tuple[str, str]]],
        sampled: Callable[[str], Sampled],
    ) -> None:
        self._burst, self._margin = settings.drift_burst, settings.drift_margin
        self._sample_rate, self._sampled = settings.sample_rate, sampled
        self._models, self._guards = models, guards
        self._sources, self._versions = sources, versions_with_metrics
        self._watched: dict[tuple[str, str], _Watched] = {}
        self._started = time.time()

    def observe(self, predictor: Predictor, batch: Sequence[Scored]) -> None:
        watched = self._watch(predictor)
        # A pinned version has a window of its own. A candidate's is to become the serving one.
        counted = ("live",) if predictor in self._models.candidates() else ("live", "pinned")
        images = [(self._sources.label(i.source), i) for i in batch if i.traffic in counted]
        for label, image in images:
            watched.window.add(
                label,
                flagged=image.is_flagged,
                confidence=image.confidence,
                class_index=image.class_index,
                reasons=image.reasons,
            )
            watched.classes[label].add(image.class_index)
        if self._sample_rate:
            for source, count in Counter(label for label, _ in images if label != OTHER).items():
                self._period(predictor, source).images += count

    def report(self, predictor: Predictor, seconds: int) -> DriftReport:
        watched, doubts = self._watch(predictor), self._guards.doubts(predictor)
        by_source = watched.window.by_source(seconds)
        most_urgent = sorted(doubts.items(), key=lambda each: urgency(each[1]))
        listed: dict[str | None, Doubt | None] = {
            **dict.fromkeys(by_source),
            **dict(most_urgent[:_LISTED_DOUBTS]),
            **self._by_label(doubts),
            None: worst(doubts.values()),
        }
        mixes = watched.class_mixes(seconds, listed, self._burst)
        findings = {name: Findings(doubt, mixes.get(name)) for name, doubt in listed.items()}
        for source, each in self._corrections(predictor, by_source):
            findings[source].corrections.append(each)
            findings[None].corrections.append(each)
        estimator = predictor.manifest.accuracy_estimator
        overall, sources = judge(by_source, watched.bound, self._burst, estimator, findings)
        return DriftReport(
            **overall.model_dump(),
            model=predictor.name,
            version=predictor.version,
            window_seconds=seconds,
            false_flag_rate=predictor.false_flag_rate,
            false_flag_rate_bound=watched.bound,
            sources_in_doubt=len(doubts),
            sources=sources,
        )

    def collect(self) -> Iterator[Metric]:
        states, mixes = {}, {}
        for predictor in (*self._models, *self._models.candidates()):
            key = predictor.name, predictor.version
            is_serving = predictor in self._models
            watched = self._watch(predictor) if is_serving else self._watched.get(key)
            if not watched or not (is_serving or watched.window.by_source()):
                continue  # A shadow answers nobody, and must not repeat the serving one's alerts.
            states |= {(*key, label): 0 for label in self._sources.labels}
            for label, doubt in self._by_label(self._guards.doubts(predictor)).items():
                states[*key, label] = GUARD_STATES.index(doubt.state)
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
            VERSION,
            {key: each.bound for key, each in self._watched.items()},
        )
        yield gauge(
            "drift_burst_images",
            "Images that the drift rules count as one draw: --drift-burst.",
            VERSION,
            dict.fromkeys(self._watched, self._burst),
        )

    def _by_label(self, doubts: dict[str, Doubt]) -> dict[str, Doubt]:
        """`other` has the worst of those past the cap."""
        found: dict[str, Doubt] = {}
        for source, doubt in doubts.items():
            label = self._sources.label(source)
            found[label] = min(doubt, found.get(label, doubt), key=urgency)
        return found

    def _period(self, predictor: Predictor, source: str) -> _Period:
        since = self._guards.changed_since(SourceKey.of(predictor, source))
        periods = self._watch(predictor).periods
        if source not in periods:
            # Before this server started, a source that is trusted now may have been in doubt.
            periods[source] = _Period(since, since or self._started)
        elif periods[source].changed_since != since:
            periods[source] = _Period(since, since or time.time())
        return periods[source]

    def _corrections(
        self, predictor: Predictor, by_source: dict[str, Counts]
    ) -> Iterator[tuple[str, Correction]]:
        periods, estimator = self._watch(predictor).periods, predictor.manifest.accuracy_estimator
        samples = defaultdict[str, list[tuple[str, bool | None]]](list)
        for entry, is_right in self._sampled(predictor.name):
            period = periods.get(entry.source) if entry.source in by_source else None
            is_present = period and entry.time >= period.start
            if is_present and entry.head == predictor.head_version(entry.source):
                samples[entry.source].append((entry.id, is_right))
        bursts = 1 + (self._burst - 1) * self._sample_rate, self._burst
        for source, sample in samples.items():
            covered = labelled_throughout(np.array([right is not None for _, right in sample]))
            used = [sample[at] for at in np.flatnonzero(covered)[-NEWEST_LABELS:]]
            if not used:
                continue
            known = [read_id(id) for id, right in used if right is not None]
            labelled = Counts(len(known), 0, sum(each.confidence**2 for each in known if each))
            labelled.classes.update(each.class_index for each in known if each)
            now = rough_estimate(by_source[source], self._burst, estimator)
            then = rough_estimate(labelled, 1, estimator)["value"]
            images = min(periods[source].images, by_source[source].images)
            yield source, correction(now, then, [right for _, right in used], images, bursts)

    def _watch(self, predictor: Predictor) -> _Watched:
        labels = (predictor.name, predictor.version)
        if labels not in self._watched:
            kept = {*self._versions(), *self._models.loaded()}
            self._watched = {key: each for key, each in self._watched.items() if key in kept}
            reference, rate = predictor.head.flag.reference, predictor.false_flag_rate
            bound = rate_bound(reference.group_sizes, rate) + self._margin
            has_mix = reference.predicted is not None
            usual_mix = UsualMix(reference, predictor.classes, rate) if has_mix else None
            classes = defaultdict[str, ClassWindow](partial(ClassWindow, len(predictor.classes)))
            self._watched[labels] = _Watched(min(bound, 1), usual_mix, classes)
        return self._watched[labels]
