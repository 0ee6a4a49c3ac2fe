"""The verdict on a window of traffic."""

from typing import Literal, Self

from pydantic import BaseModel, Field

from ....models.base.choices import Reason
from ....models.head.accuracy import AccuracyEstimator, Estimate
from .formula import flag_limit, source_shares
from .window import Counts


class DriftVerdict(BaseModel):
    verdict: Literal["drift", "no_drift", "not_enough_traffic"] = Field(
        description="`not_enough_traffic`: even a flag on every image could be chance."
    )
    images: int
    flags: int
    ood_rate: float | None = Field(description="Flags per image; null with no images.")
    ood_rate_limit: float | None = Field(description="A higher `ood_rate` is drift.")
    ood_reasons: dict[Reason, int] = Field(
        description="Flagged images by reason, the commonest first. An image may have several."
    )
    estimated_accuracy: Estimate | None = Field(
        description="Null with too few images, or for a bundle with no estimator."
    )

    @classmethod
    def of(
        cls,
        counts: Counts,
        bound: float,
        burst: float,
        estimator: AccuracyEstimator | None,
        shares: int = 1,
    ) -> Self:
        images, flags = counts.images, counts.flags
        limit = float(flag_limit(images, bound, burst=burst, shares=shares))
        judged = "drift" if flags > limit else "no_drift"
        return cls(
            verdict=judged if limit < images else "not_enough_traffic",
            images=images,
            flags=flags,
            ood_rate=flags / images if images else None,
            ood_rate_limit=limit / images if images else None,
            ood_reasons=dict(counts.reasons.most_common()),
            estimated_accuracy=_estimate(counts, burst, estimator),
        )


class DriftReport(DriftVerdict):
    model: str
    version: str
    window_seconds: int
    false_flag_rate: float
    false_flag_rate_bound: float = Field(description="What the limit falls to at high volume.")
    sources: dict[str, DriftVerdict] = Field(description="Each named source in the window.")


def judge(
    by_source: dict[str, Counts],
    bound: float,
    burst: float,
    estimator: AccuracyEstimator | None = None,
) -> tuple[DriftVerdict, dict[str, DriftVerdict]]:
    """All traffic together, and each named source."""
    total = Counts()
    for counts in by_source.values():
        total += counts
    named = sorted(filter(None, by_source))
    shares = source_shares(len(named))
    sources = {
        name: DriftVerdict.of(by_source[name], bound, burst, estimator, shares) for name in named
    }
    return DriftVerdict.of(total, bound, burst, estimator), sources


def _estimate(counts: Counts, burst: float, estimator: AccuracyEstimator | None) -> Estimate | None:
    if estimator is None or not counts.images:
        return None
    draws = int(counts.images / burst)  # A run of similar images says no more than one of them.
    return estimator.estimate(draws, counts.squared_confidence * (draws / counts.images))
