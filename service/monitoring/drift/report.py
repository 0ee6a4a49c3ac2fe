"""The verdict on a window of traffic, and on the guard's state now."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Literal, Self, get_args

from pydantic import BaseModel, Field

from ....models.base.choices import GuardState, Reason
from ....models.head.accuracy import AccuracyEstimator, Estimate
from ...inference.guards import Doubt
from .class_mix import ClassMix
from .formula import flag_limit, source_shares
from .labelled import Correction, corrected
from .window import Counts

GUARD_STATES: tuple[GuardState, ...] = get_args(GuardState)  # from the best
UNKNOWN_ACCURACY = Estimate(value=0.5, low=0, high=1)


@dataclass
class Findings:
    """What is known of a source, or of all together, beside the counts of its window."""

    doubt: Doubt | None = None
    class_mix: ClassMix | None = None
    corrections: list[Correction] = field(default_factory=list)


class DriftVerdict(BaseModel):
    verdict: Literal["drift", "no_drift", "not_enough_traffic"] = Field(
        description="`drift`: the guard has tripped, or `ood_rate` is over its limit. "
        "`not_enough_traffic`: even a flag on every image could be chance."
    )
    guard: GuardState = Field(description="Now, whatever the window. A model's is its worst.")
    guard_since: datetime | None = Field(description="Null while it is `trusted`.")
    images: int
    flags: int
    ood_rate: float | None = Field(description="Flags per image; null with no images.")
    ood_rate_limit: float | None = Field(description="A higher `ood_rate` is drift.")
    ood_reasons: dict[Reason, int] = Field(
        description="Flagged images by reason, the commonest first. An image may have several."
    )
    class_mix: ClassMix | None = Field(description="Null for a bundle of format 1 or 2.")
    estimated_accuracy: Estimate | None = Field(
        description="Without labels, null with too few images or for a bundle with no estimator."
    )
    labels_used: int = Field(description="Labels of the random sample in that estimate.")

    @classmethod
    def of(
        cls,
        counts: Counts,
        found: Findings,
        bound: float,
        burst: float,
        estimator: AccuracyEstimator | None,
        shares: int = 1,
    ) -> Self:
        images, flags, doubt = counts.images, counts.flags, found.doubt
        if found.class_mix:
            bound = min(bound + found.class_mix.ood_rate_allowance, 1)
        limit = float(flag_limit(images, bound, burst=burst, shares=shares))
        calm = "no_drift" if limit < images else "not_enough_traffic"
        accuracy = _with_labels(counts, burst, estimator, found.corrections)
        return cls(
            verdict="drift" if doubt or flags > limit else calm,
            guard=doubt.state if doubt else "trusted",
            guard_since=datetime.fromtimestamp(doubt.since, UTC) if doubt else None,
            images=images,
            flags=flags,
            ood_rate=flags / images if images else None,
            ood_rate_limit=limit / images if images else None,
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
    false_flag_rate_bound: float = Field(description="What the limit falls to at high volume.")
    sources_in_doubt: int = Field(description="Also those that `sources` does not list.")
    sources: dict[str, DriftVerdict] = Field(
        description="Each named source that is in the window or in doubt."
    )


def judge(
    by_source: dict[str, Counts],
    bound: float,
    burst: float,
    estimator: AccuracyEstimator | None = None,
    findings: Mapping[str | None, Findings] | None = None,
) -> tuple[DriftVerdict, dict[str, DriftVerdict]]:
    """All traffic together, whose `findings` are under None, and each named source."""
    total, findings = Counts(), findings or {}
    for counts in by_source.values():
        total += counts

    def verdict(name: str | None, counts: Counts, shares: int = 1) -> DriftVerdict:
        found = findings.get(name, Findings())
        return DriftVerdict.of(counts, found, bound, burst, estimator, shares)

    shares = source_shares(max(sum(map(bool, by_source)), 1))
    named = sorted(filter(None, {*by_source, *findings}))
    sources = {name: verdict(name, by_source.get(name, Counts()), shares) for name in named}
    return verdict(None, total), sources


def urgency(doubt: Doubt) -> tuple[int, float]:
    """Sorts the worst state first, and within it the oldest."""
    return -GUARD_STATES.index(doubt.state), doubt.since


def worst(doubts: Iterable[Doubt]) -> Doubt | None:
    return min(doubts, key=urgency, default=None)


def estimate(counts: Counts, burst: float, estimator: AccuracyEstimator | None) -> Estimate | None:
    if estimator is None or not counts.images:
        return None
    draws = int(counts.images / burst)  # A run of similar images says no more than one of them.
    squares = counts.squared_confidence * (draws / counts.images)
    return estimator.estimate(draws, squares, counts.classes)


def rough_estimate(counts: Counts, burst: float, estimator: AccuracyEstimator | None) -> Estimate:
    """Also for too few images or no estimator, with an interval that then says nothing."""
    if found := estimate(counts, burst, estimator):
        return found
    as_if_many = estimate(counts, counts.images / 1000, estimator) or UNKNOWN_ACCURACY
    return Estimate(value=as_if_many["value"], low=0, high=1)


def _with_labels(
    counts: Counts,
    burst: float,
    estimator: AccuracyEstimator | None,
    corrections: Sequence[Correction],
) -> Estimate | None:
    alone = estimate(counts, burst, estimator)
    if not corrections or not (alone or sum(c.images for c in corrections) == counts.images):
        return alone
    return corrected(rough_estimate(counts, burst, estimator), counts.images, corrections)
