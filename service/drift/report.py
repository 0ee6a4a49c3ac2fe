"""The verdict on a window of traffic."""

from typing import Literal, Self

from pydantic import BaseModel, Field

from .formula import WINDOW_SECONDS, flag_limit, source_shares
from .window import Counts


class DriftVerdict(BaseModel):
    verdict: Literal["drift", "no_drift", "not_enough_traffic"] = Field(
        description="`not_enough_traffic`: even a flag on every image could be chance."
    )
    images: int
    flags: int
    ood_rate: float | None = Field(description="Flags per image; null with no images.")
    ood_rate_limit: float | None = Field(description="A higher `ood_rate` is drift.")

    @classmethod
    def of(cls, counts: Counts, bound: float, burst: float, shares: int = 1) -> Self:
        images, flags = counts.images, counts.flags
        limit = float(flag_limit(images, bound, burst=burst, shares=shares))
        judged = "drift" if flags > limit else "no_drift"
        return cls(
            verdict=judged if limit < images else "not_enough_traffic",
            images=images,
            flags=flags,
            ood_rate=flags / images if images else None,
            ood_rate_limit=limit / images if images else None,
        )


class DriftReport(DriftVerdict):
    model: str
    version: str
    window_seconds: int = WINDOW_SECONDS
    false_flag_rate: float
    false_flag_rate_bound: float = Field(description="What the limit falls to at high volume.")
    sources: dict[str, DriftVerdict] = Field(description="Each named source in the window.")


def judge(
    by_source: dict[str, Counts], bound: float, burst: float
) -> tuple[DriftVerdict, dict[str, DriftVerdict]]:
    """All traffic together, and each named source."""
    total = Counts(
        sum(each.images for each in by_source.values()),
        sum(each.flags for each in by_source.values()),
    )
    named = sorted(filter(None, by_source))
    shares = source_shares(len(named))
    sources = {name: DriftVerdict.of(by_source[name], bound, burst, shares) for name in named}
    return DriftVerdict.of(total, bound, burst), sources
