"""The verdict on a window of traffic, and on the guard's state now."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Literal, NamedTuple, Self, get_args

import numpy as np
from pydantic import BaseModel, Field

from ....models.base.choices import GuardState, Reason
from ....models.base.source_names import UNNAMED
from ....models.head.accuracy import FEWEST_IMAGES, AccuracyEstimator, Estimate, Terms
from ...inference.guards import Doubt
from .class_mix import ClassMix
from .formula import flag_limit, source_shares
from .labelled import Correction, corrected
from .window import Counts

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
