"""Whether live traffic has changed, how, and what that costs in accuracy.

The verdict rests on the guard, and on `flag_limit`: the most flags that in-distribution traffic
explains. A clean day may pass it in three ways, with chances of 2%, 2% and 1%: an unlucky
calibration set, an unlucky window of all traffic, and one of a single source.
docker/prometheus/rules.yml states the same in PromQL, and a test holds the two equal.
"""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal, NamedTuple, get_args
from weakref import WeakKeyDictionary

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
from ..inference.guards import Doubt, Guards
from ..registry.catalog import Models
from .flagged.records import Entry
from .metrics import OTHER, VERSION, SourceLabels, gauge
from .traffic import WINDOW_SECONDS, Counts, Period, Traffic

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
        if len(mixes) == 1:
            return mixes[0]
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


@dataclass(eq=False)
class Baseline:
    """What one head's traffic is judged against."""

    bound: float
    estimator: AccuracyEstimator | None = None
    mix: ExpectedMix | None = None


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
class Source:
    """What is known of one, in a window."""

    baseline: Baseline
    counts: Counts
    predicted: Ints | int = 0  # the count of each class
    doubt: Doubt | None = None
    correction: Correction | None = None


def judge(sources: Mapping[str, Source], burst: float) -> dict[str | None, DriftVerdict]:
    """Each named source, and under None all traffic together, also that with no name."""
    named = {name: sources[name] for name in sorted(sources) if name}
    shares = source_shares(max(sum(each.counts.images > 0 for each in named.values()), 1))
    # A silent source shows in its own verdict alone, unless it has no name to show by.
    heard = [s.doubt for name, s in sources.items() if s.doubt and not (name and s.doubt.is_silent)]
    active = [each for each in sources.values() if each.counts.images] or [sources[UNNAMED]]
    overall = _verdict(active, min(heard, key=_urgency, default=None), burst, shares=1)
    return {None: overall} | {n: _verdict([s], s.doubt, burst, shares) for n, s in named.items()}


def _verdict(
    sources: Sequence[Source], doubt: Doubt | None, burst: float, shares: int
) -> DriftVerdict:
    total, by_head = Counts(), defaultdict[Baseline, Counts](Counts)
    for each in sources:
        total += each.counts
        by_head[each.baseline] += each.counts
    parts = [(counts, head) for head, counts in by_head.items()]
    images, flags, class_mix = total.images, total.flags, None
    mixes = [(head.mix, counts.images) for counts, head in parts if head.mix]
    if len(mixes) == len(parts):
        predicted = np.asarray(sum(each.predicted for each in sources))
        class_mix = ExpectedMix.blend(mixes).compare(predicted, flags, burst)

    # A sum of binomials with several rates varies less than one with their mean.
    bound = sources[0].baseline.bound
    bound += sum(counts.images * (head.bound - bound) for counts, head in parts) / max(images, 1)
    allowance = class_mix.ood_rate_allowance if class_mix else 0
    limit = float(flag_limit(images, min(bound + allowance, 1), burst=burst, shares=shares))
    calm = "no_drift" if limit < images else "not_enough_traffic"

    accuracy = estimate(parts, burst)
    corrections = [each.correction for each in sources if each.correction]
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
        ood_reasons=dict(total.reasons.most_common()),
        class_mix=class_mix,
        estimated_accuracy=accuracy,
        labels_used=sum(each.labels for each in corrections) if accuracy else 0,
    )


class DriftMonitor(Collector):
    """Gathers what `judge` needs, for /drift and for the gauges. Used from the event loop only."""

    def __init__(
        self,
        settings: Settings,
        models: Models,
        guards: Guards,
        labels: SourceLabels,
        traffic: Traffic,
        fair_sample: Callable[[str], Sequence[Entry]],
    ) -> None:
        self._settings, self._models, self._guards = settings, models, guards
        self._labels, self._traffic, self._fair_sample = labels, traffic, fair_sample
        self._baselines = WeakKeyDictionary[Predictor, dict[str, Baseline]]()  # by head

    def report(self, predictor: Predictor, seconds: int) -> DriftReport:
        doubts = self._guards.doubts(predictor)
        most_urgent = sorted(doubts, key=lambda name: _urgency(doubts[name]))[:_LISTED_DOUBTS]
        sources = self._sources(predictor, seconds, doubts, most_urgent)
        if self._settings.sample_rate:
            self._add_corrections(predictor, sources)
        verdicts = judge(sources, self._settings.drift_burst)
        return DriftReport(
            **verdicts[None].model_dump(),
            model=predictor.name,
            version=predictor.version,
            window_seconds=seconds,
            false_flag_rate=predictor.false_flag_rate,
            sources_in_doubt=len(doubts),
            sources={name: each for name, each in verdicts.items() if name},
        )

    def baseline(self, predictor: Predictor, source: str) -> Baseline:
        known, head = self._baselines.setdefault(predictor, {}), predictor.head_version(source)
        if head not in known:
            view = predictor.for_source(source)
            classes = predictor.manifest.with_all_classes().classes
            reference, rate = view.head.flag.reference, view.false_flag_rate
            bound = min(rate_bound(reference.group_sizes, rate) + self._settings.drift_margin, 1)
            mix = None if reference.predicted is None else ExpectedMix(reference, classes, rate)
            known[head] = Baseline(bound, view.manifest.accuracy_estimator, mix)
        return known[head]

    def collect(self) -> Iterator[Metric]:
        states, silent, changed, allowances = {}, {}, {}, {}
        on_trial = filter(None, (each.candidate for each in self._models.rollouts()))
        # A shadow answers nobody, and must not repeat the serving one's alerts.
        canaries = [each.predictor for each in on_trial if each.predictor and each.share]
        for predictor in (*self._models, *canaries):
            key, doubts = (predictor.name, predictor.version), self._guards.doubts(predictor)
            sources = self._sources(predictor, WINDOW_SECONDS, doubts, self._labels.labels)
            for label, source in sources.items():
                doubt = source.doubt or Doubt("trusted", 0)
                states[*key, label] = GUARD_STATES.index(doubt.state)
                silent[*key, label] = doubt.is_silent
            for name, verdict in judge(sources, self._settings.drift_burst).items():
                if mix := verdict.class_mix:
                    scope = (*key, "source" if name else "model", name or UNNAMED)
                    changed[scope], allowances[scope] = mix.changed, mix.ood_rate_allowance
        by_source, by_scope = (*VERSION, "source"), (*VERSION, "scope", "source")
        help = "0 for trusted, 1 for source_changed and 2 for errors_over_budget."
        yield gauge("guard_state", help, by_source, states)
        help = "1 for a source in doubt that has sent nothing for a day. The alerts pass over it."
        yield gauge("guard_silent", help, by_source, silent)
        help = "1 if the last five minutes' classes are mixed unlike the validation set's."
        yield gauge("class_mix_changed", help, by_scope, changed)
        help = "What a changed class mix adds to false_flag_rate_bound."
        yield gauge("class_mix_allowance", help, by_scope, allowances)

    def _sources(
        self, predictor: Predictor, seconds: int, doubts: dict[str, Doubt], more: Collection[str]
    ) -> dict[str, Source]:
        """Each label that is in the window or in doubt, and `more`."""
        counts, by_label = self._traffic.by_source(predictor, seconds), dict[str, Doubt]()
        for name, doubt in doubts.items():  # `other` has the worst of those past the cap.
            label = self._labels.label(name)
            by_label[label] = min(doubt, by_label.get(label, doubt), key=_urgency)
        doubts = doubts | by_label
        sources = {
            name: Source(self.baseline(predictor, name), Counts(), doubt=doubts.get(name))
            for name in (UNNAMED, *counts, *by_label, *more)
        }
        classes = len(predictor.manifest.with_all_classes().classes)
        for label, own in counts.items():
            window = self._traffic.answered(predictor, label).classes[label]
            predicted = window.counts(seconds, time.monotonic())
            sources[label].counts = own
            sources[label].predicted = np.pad(predicted, (0, classes - len(predicted)))
        return sources

    def _add_corrections(self, predictor: Predictor, sources: Mapping[str, Source]) -> None:
        samples = defaultdict[str, list[Entry]](list)
        for entry in self._fair_sample(predictor.name):
            if entry.head == predictor.head_version(entry.source):
                samples[entry.source].append(entry)
        for name, source in sources.items():
            if name != OTHER and source.counts.images:
                period = self._traffic.answered(predictor, name).periods[name]
                source.correction = self._correction(source, period, samples[name])

    def _correction(self, source: Source, period: Period, sample: list[Entry]) -> Correction | None:
        used = [entry for entry in sample if entry.time >= period.start][-_NEWEST_LABELS:]
        if not (known := list(filter(None, (read_id(entry.id) for entry in used if entry.label)))):
            return None
        labelled = Counts(len(known), 0, sum(each.confidence**2 for each in known))
        labelled.classes.update(each.class_index for each in known)
        burst, rate = self._settings.drift_burst, sum(e.sample_rate for e in used) / len(used)
        now = _rough_estimate([(source.counts, source.baseline)], burst)
        then = _rough_estimate([(labelled, source.baseline)], 1)["value"]
        right, images = [entry.is_right for entry in used], min(period.images, source.counts.images)
        return correction(now, then, right, images, (1 + (burst - 1) * rate, burst))


def _urgency(doubt: Doubt) -> tuple[bool, int, float]:
    """Sorts the worst state first, within it the oldest, and silent sources last."""
    return doubt.is_silent, -GUARD_STATES.index(doubt.state), doubt.since
