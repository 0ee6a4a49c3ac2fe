"""Whether live traffic has changed, how, and what that costs in accuracy.

The verdict rests on the guard, and on `flag_limit`: the most flags that in-distribution traffic
explains. A clean day may pass it in three ways, with chances of 2%, 2% and 1%: an unlucky
calibration set, an unlucky window of all traffic, and one of a single source.
docker/prometheus/rules.yml states the same in PromQL, and a test holds the two equal.
"""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Literal, NamedTuple, get_args

import numpy as np
from numpy.typing import ArrayLike
from prometheus_client.core import Metric
from prometheus_client.registry import Collector
from pydantic import BaseModel, Field
from scipy.special import betaincinv, rel_entr

from ...models.base.arguments import UNNAMED
from ...models.base.backbone import Floats, Ints
from ...models.base.choices import GuardState, Reason
from ...models.head.accuracy import FEWEST_IMAGES, AccuracyEstimator, Estimate, Terms
from ...models.head.flag import Reference, flagged_ranks, is_flagged
from ...models.predictor import Predictor
from ...models.results import read_id
from ..base.settings import Settings
from ..inference.guards import Doubt, Guards, SourceKey
from ..inference.items import Scored
from ..registry.catalog import Models
from .flagged.records import Entry
from .metrics import HEAD, OTHER, VERSION, SourceLabels, VersionKey, gauge
from .windows import WINDOW_SECONDS, ClassWindow, Counts, Histories, Recent, Window

GUARD_STATES: tuple[GuardState, ...] = get_args(GuardState)  # from the best

_CALIBRATION_QUANTILE = 0.98
# A normal variable passes its root with a chance of 0.02 / 1440: 2% a day, at one look a minute.
_Z_SQUARED = 17.57
# It bounds the chance that one look at unchanged traffic finds any class moved.
_FALSE_ALARM = 0.001
# A class's odds must change by this factor, however sure a smaller change is.
_LEAST_FACTOR = 1.5
_DEVIATIONS = 2.5
_NEWEST_LABELS = 300
# The share of a difference between two estimates that may be their own error.
_SLOPE_ERROR = 0.5
_LISTED_CLASSES = 10
_LISTED_DOUBTS = 1000


class MovedClass(BaseModel):
    label: str
    class_index: int
    usual_share: float = Field(description="Among the validation images.")
    share: float


class ClassMix(BaseModel):
    changed: bool
    moved: list[MovedClass] = Field(
        description=f"Up to {_LISTED_CLASSES} classes, the surest first."
    )
    ood_rate_allowance: float = Field(description="What this mix adds to the flags' bound.")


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


class DriftReport(DriftVerdict):
    model: str
    version: str
    window_seconds: int
    false_flag_rate: float
    sources_in_doubt: int = Field(description="Also those that `sources` does not list.")
    sources: dict[str, DriftVerdict] = Field(
        description="Each named source that is in the window or in doubt."
    )


def rate_bound(group_sizes: Ints, rate: float) -> float:
    """A high quantile of the real false-flag rate, over draws of the calibration set.

    A group's n scores cut its images into n + 1 equally likely cells, and the flag takes the top
    ones. All groups' cells together follow a Dirichlet law, so the flagged share follows a Beta
    law. Ties can only lower that share.
    """
    cells = (group_sizes + 1).tolist()
    flagged = sum(flagged_ranks(each - 1, rate) for each in cells)
    # Small groups round the rate down, but the rate that the user chose is never drift.
    return max(rate, float(betaincinv(flagged, sum(cells) - flagged, _CALIBRATION_QUANTILE)))


def source_shares(sources: int) -> int:
    """Sources divide among themselves half the budget that all traffic together has."""
    return 2 * sources


def flag_limit(images: ArrayLike, bound: float, *, burst: float = 1, shares: int = 1) -> Floats:
    """More flags than this are drift, with a chance of 0.02 / 1440 / `shares` of being wrong.

    The Cornish–Fisher quantile of Binomial(images, bound), with a continuity correction, where
    each run of `burst` images counts as one draw. It errs on the high side.
    """
    images = np.asarray(images, np.float64)
    z_squared = _Z_SQUARED + 2 * np.log(shares)
    spread = np.sqrt(z_squared * burst * images * bound * (1 - bound))
    skew = (z_squared - 1) * max(1 - 2 * bound, 0) / 6
    return np.minimum(images * bound + spread + burst * (skew + 0.5), images)


class ExpectedMix:
    """The predicted classes' shares among the validation images, and how often each is flagged.

    Another mix is no drift, since each image may be as ordinary as ever. But some classes are
    flagged more often than others, so the flags' limit must follow the mix.
    """

    def __init__(self, reference: Reference, classes: Sequence[str], rate: float) -> None:
        assert reference.predicted is not None
        self._classes = classes
        self._counts = np.bincount(reference.predicted, minlength=len(classes))
        flagged = is_flagged(reference.p_values(reference.scores, reference.predicted), rate)
        flags = np.bincount(reference.predicted, flagged, len(classes))
        # Two made-up images each, so that a class with few or none is never taken for known.
        self._rates = (flags + 2 * rate) / (self._counts + 2)
        cautious = (flags + 1) / (self._counts + 2)
        self._variances = cautious * (1 - cautious) / (self._counts + 3)

    @staticmethod
    def blend(parts: Sequence[tuple["ExpectedMix", int]]) -> "ExpectedMix":
        """What to expect where each of several heads has answered so many images."""
        mixes, images = zip(*parts, strict=True)
        weights, sizes = np.divide(images, sum(images)), [mix._counts.sum() for mix in mixes]
        counts, rates, variances = np.stack([[m._counts, m._rates, m._variances] for m in mixes], 1)
        shares = counts * (weights / sizes)[:, None]
        within_class = (shares + 1e-12) / (shares + 1e-12).sum(axis=0)
        blend = copy(mixes[0])
        # As many validation images as would give the shares the same variance.
        blend._counts = shares.sum(axis=0) / (weights**2 / sizes).sum()
        blend._rates = (within_class * rates).sum(axis=0)
        blend._variances = (within_class**2 * variances).sum(axis=0)
        return blend

    def compare(self, counts: Ints, flags: int, burst: float = 1) -> ClassMix:
        """A G-test of each class against the rest. The validation set is a sample too."""
        if not counts.any():
            return ClassMix(changed=False, moved=[], ood_rate_allowance=0)
        both = np.stack([self._counts, counts / burst])
        sizes = both.sum(axis=1, keepdims=True)
        shares, pooled = both / sizes, both.sum(axis=0) / sizes.sum()
        evidence = (sizes * (rel_entr(shares, pooled) + rel_entr(1 - shares, 1 - pooled))).sum(0)
        old, new = shares
        odds = np.stack([new * (1 - old), old * (1 - new)])
        is_large = odds.max(axis=0) >= _LEAST_FACTOR * odds.min(axis=0)
        found = np.flatnonzero(is_large & (evidence > math.log(len(old) / _FALSE_ALARM)))
        moved = [
            MovedClass(label=self._classes[c], class_index=c, usual_share=old[c], share=new[c])
            for c in map(int, found[np.argsort(-evidence[found])][:_LISTED_CLASSES])
        ]
        rise = (new - old) @ self._rates
        rise += _DEVIATIONS * math.sqrt((new - old) ** 2 @ self._variances)
        # Outliers crowd into one class too, and must not excuse their own flags.
        is_excuse = moved and flags < counts.sum() / 2
        allowance = max(rise, 0) if is_excuse else 0
        return ClassMix(changed=bool(moved), moved=moved, ood_rate_allowance=allowance)


class Baseline(NamedTuple):
    """What one head's traffic is judged against."""

    bound: float
    estimator: AccuracyEstimator | None = None


# Some traffic, in a part for each head that answered.
Parts = Sequence[tuple[Counts, Baseline]]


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


def _rough_estimate(parts: Parts, burst: float) -> Estimate:
    """Also for too few images or no estimator, with an interval that then says nothing."""
    if found := estimate(parts, burst):
        return found
    as_if_many = estimate(parts, burst=0.001)
    return Estimate(value=as_if_many["value"] if as_if_many else 0.5, low=0, high=1)


class Correction(NamedTuple):
    """Of the estimated accuracy, by the labels on a source's random sample.

    Labels come late, so they are not of the window's images. They measure how far off the estimate
    was on their own images, and that bias is taken to last until the source's images change.
    """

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
    reach = max(now["high"] - now["value"], now["value"] - now["low"])
    prior = max((reach / 2) ** 2, bias**2 - noise)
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


@dataclass
class Findings:
    """What is known of a source, or of all together, beside the counts of its window."""

    doubt: Doubt | None = None
    class_mix: ClassMix | None = None
    corrections: list[Correction] = field(default_factory=list)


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
        return _verdict(parts, findings.get(name, Findings()), burst, shares)

    shares = source_shares(max(sum(map(bool, by_source)), 1))
    named = sorted(filter(None, {*by_source, *findings}))
    sources = {name: verdict(name, {name: by_source.get(name, Counts())}, shares) for name in named}
    return verdict(None, {UNNAMED: Counts()} | by_source), sources


def _verdict(parts: Parts, found: Findings, burst: float, shares: int) -> DriftVerdict:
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
    accuracy, corrections = estimate(parts, burst), found.corrections
    if corrections and (accuracy or sum(each.images for each in corrections) == images):
        accuracy = corrected(_rough_estimate(parts, burst), images, corrections)
    return DriftVerdict(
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
        labels_used=sum(each.labels for each in corrections) if accuracy else 0,
    )


@dataclass(slots=True)
class _Period:
    """The time since a source's images last changed, or changed back."""

    changed_since: float
    start: float
    images: int = 0


class _Traffic:
    """What one head has answered, by the label of the source."""

    def __init__(self, classes: int) -> None:
        self.window = Window()
        self.classes = defaultdict[str, ClassWindow](lambda: ClassWindow(classes))
        self.periods: dict[str, _Period] = {}


class _Head(NamedTuple):
    version: str
    baseline: Baseline
    expected_mix: ExpectedMix | None
    # The versions that share a head share this, so a new head for one source restarts no other's.
    live: _Traffic
    pinned: _Traffic  # of one version, while another serves with this head


@dataclass
class _Version:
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

    def by_source(self, seconds: int, now: float) -> dict[str, Counts]:
        """Less what the bundle's own head answered for a source before that had one."""
        return {
            label: counts
            for name, head in self.heads.items()
            for label, counts in self.traffic(name).window.by_source(seconds, now).items()
            if self.head(label) is head
        }

    def class_mixes(
        self, seconds: int, now: float, names: Iterable[str | None], burst: float
    ) -> dict[str | None, ClassMix]:
        """None names all sources together."""
        classes = defaultdict[str | None, Ints](lambda: np.zeros(self.class_count, int))
        flags, images = Counter[str | None](), Counter[ExpectedMix | None]()
        for source, counts in self.by_source(seconds, now).items():
            own = self.traffic(source).classes[source].counts(seconds, now)
            for name in (source, None):
                classes[name][: len(own)] += own
                flags[name] += counts.flags
            images[self.head(source).expected_mix] += counts.images
        expected = {name: self.head(name or UNNAMED).expected_mix for name in names}
        if images:
            parts = [(mix, count) for mix, count in images.items() if mix]
            expected[None] = ExpectedMix.blend(parts) if len(parts) == len(images) else None
        return {
            name: mix.compare(classes[name], flags[name], burst)
            for name, mix in expected.items()
            if mix
        }


class DriftMonitor(Collector):
    """Each head's recent live traffic, its verdict, and the gauges that the drift rules read.

    Used from the event loop only.
    """

    def __init__(
        self,
        settings: Settings,
        models: Models,
        guards: Guards,
        sources: SourceLabels,
        versions_with_metrics: Callable[[], Collection[VersionKey]],
        fair_sample: Callable[[str], Sequence[Entry]],
    ) -> None:
        self._burst, self._margin = settings.drift_burst, settings.drift_margin
        self._sample_rate, self._fair_sample = settings.sample_rate, fair_sample
        self._models, self._guards = models, guards
        self._sources, self._versions_with_metrics = sources, versions_with_metrics
        self._versions: dict[VersionKey, _Version] = {}
        self._started = time.time()
        self.histories = defaultdict[str, Histories](Histories)  # by model

    def observe(self, predictor: Predictor, batch: Sequence[Scored]) -> None:
        version, now = self._open(predictor), time.monotonic()
        # A candidate's window is to become the serving one.
        counted = ("live",) if predictor in self._models.candidates() else ("live", "pinned")
        by_source = defaultdict[str, list[Scored]](list)
        for image in batch:
            if image.traffic in counted:
                by_source[image.source].append(image)
        for source, images in by_source.items():
            version.answered_at, label = now, self._sources.label(source)
            traffic = version.traffic(label)
            for image in images:
                traffic.window.add(label, image, now)
                traffic.classes[label].add(image.class_index, now)
            if predictor in self._models:
                state = self._state(predictor, source)
                self.histories[predictor.name].add(source, images, state, time.time())
            if self._sample_rate and label != OTHER:
                self._period(traffic, predictor, source).images += len(images)

    def report(self, predictor: Predictor, seconds: int) -> DriftReport:
        version, doubts = self._open(predictor), self._guards.doubts(predictor)
        by_source = version.by_source(seconds, now := time.monotonic())
        most_urgent = sorted(doubts.items(), key=lambda each: _urgency(each[1]))
        # A silent source shows in `sources` alone, unless it has no name to show by.
        heard = (doubt for name, doubt in most_urgent if not (name and doubt.is_silent))
        listed: dict[str | None, Doubt | None] = {
            **dict.fromkeys(by_source),
            **dict(most_urgent[:_LISTED_DOUBTS]),
            **self._by_label(doubts),
            None: next(heard, None),
        }
        mixes = version.class_mixes(seconds, now, listed, self._burst)
        findings = {name: Findings(doubt, mixes.get(name)) for name, doubt in listed.items()}
        for source, each in self._corrections(predictor, by_source):
            findings[source].corrections.append(each)
            findings[None].corrections.append(each)
        baselines = {source: head.baseline for source, head in version.heads.items()}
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
        return history and history.recent(self._state(predictor, source), time.time())

    def baseline(self, predictor: Predictor, source: str) -> Baseline:
        return self._open(predictor).head(source).baseline

    def collect(self) -> Iterator[Metric]:
        states, silent, mixes, now = {}, {}, {}, time.monotonic()
        for predictor in (*self._models, *self._models.candidates()):
            key, version = (predictor.name, predictor.version), self._open(predictor)
            if not (predictor in self._models or now - version.answered_at < WINDOW_SECONDS):
                continue  # A shadow answers nobody, and must not repeat the serving one's alerts.
            states |= {(*key, label): 0 for label in self._sources.labels}
            for label, doubt in self._by_label(self._guards.doubts(predictor)).items():
                states[*key, label] = GUARD_STATES.index(doubt.state)
                silent[*key, label] = doubt.is_silent
            names = None, *filter(None, self._sources.labels)
            for name, mix in version.class_mixes(WINDOW_SECONDS, now, names, self._burst).items():
                mixes[*key, "source" if name else "model", name or UNNAMED] = mix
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
                for key, each in self._versions.items()
                for source, head in each.heads.items()
            },
        )
        yield gauge(
            "drift_burst_images",
            "Images that the drift rules count as one draw: --drift-burst.",
            VERSION,
            dict.fromkeys(self._versions, self._burst),
        )

    def _state(self, predictor: Predictor, source: str) -> tuple[str, float]:
        key = SourceKey.of(predictor, source)
        return key.head, self._guards.changed_since(key)

    def _by_label(self, doubts: dict[str, Doubt]) -> dict[str, Doubt]:
        """`other` has the worst of those past the cap."""
        found: dict[str, Doubt] = {}
        for source, doubt in doubts.items():
            label = self._sources.label(source)
            found[label] = min(doubt, found.get(label, doubt), key=_urgency)
        return found

    def _period(self, traffic: _Traffic, predictor: Predictor, source: str) -> _Period:
        periods, (_, since) = traffic.periods, self._state(predictor, source)
        if source not in periods:
            # Before this server started, a source that is trusted now may have been in doubt.
            periods[source] = _Period(since, since or self._started)
        elif periods[source].changed_since != since:
            periods[source] = _Period(since, since or time.time())
        return periods[source]

    def _corrections(
        self, predictor: Predictor, by_source: dict[str, Counts]
    ) -> Iterator[tuple[str, Correction]]:
        version = self._open(predictor)
        periods = {source: version.traffic(source).periods.get(source) for source in by_source}
        samples = defaultdict[str, list[Entry]](list)
        for entry in self._fair_sample(predictor.name):
            period = periods.get(entry.source)
            is_present = period and entry.time >= period.start
            if is_present and entry.head == predictor.head_version(entry.source):
                samples[entry.source].append(entry)
        for source, sample in samples.items():
            used = sample[-_NEWEST_LABELS:]
            known = [read_id(entry.id) for entry in used if entry.label]
            if not (known and (period := periods[source])):
                continue
            rate = sum(entry.sample_rate for entry in used) / len(used)
            bursts = 1 + (self._burst - 1) * rate, self._burst
            labelled = Counts(len(known), 0, sum(each.confidence**2 for each in known if each))
            labelled.classes.update(each.class_index for each in known if each)
            baseline = version.head(source).baseline
            now = _rough_estimate([(by_source[source], baseline)], self._burst)
            then = _rough_estimate([(labelled, baseline)], 1)["value"]
            images = min(period.images, by_source[source].images)
            yield source, correction(now, then, [entry.is_right for entry in used], images, bursts)

    def _open(self, predictor: Predictor) -> _Version:
        if (key := (predictor.name, predictor.version)) not in self._versions:
            kept = {*self._versions_with_metrics(), *self._models.loaded()}
            self._versions = {old: each for old, each in self._versions.items() if old in kept}
            for gone in self.histories.keys() - {name for name, _ in kept}:
                del self.histories[gone]
            self._sources.add_heads(predictor.source_heads)
            classes = predictor.manifest.with_all_classes().classes
            names = UNNAMED, *predictor.source_heads
            heads = {name: self._head(predictor, name, classes) for name in names}
            self._versions[key] = _Version(heads, len(classes))
        version = self._versions[key]
        live = (*self._models, *self._models.candidates())
        others = () if predictor in live else [each for each in live if each.name == predictor.name]
        version.serving_elsewhere = {head for each in others for head in each.head_versions}
        return version

    def _head(self, predictor: Predictor, source: str, classes: Sequence[str]) -> _Head:
        view, version = predictor.for_source(source), predictor.head_version(source)
        reference, rate = view.head.flag.reference, view.false_flag_rate
        bound = min(rate_bound(reference.group_sizes, rate) + self._margin, 1)
        mix = None if reference.predicted is None else ExpectedMix(reference, classes, rate)
        live, pinned = _Traffic(len(view.classes)), _Traffic(len(view.classes))
        for (name, _), other in self._versions.items():
            if name == predictor.name and other.head(source).version == version:
                live = other.head(source).live
        return _Head(version, Baseline(bound, view.manifest.accuracy_estimator), mix, live, pinned)


def _urgency(doubt: Doubt) -> tuple[bool, int, float]:
    """Sorts the worst state first, within it the oldest, and silent sources last."""
    return doubt.is_silent, -GUARD_STATES.index(doubt.state), doubt.since
