"""What GET /v1/models/{name}/candidate answers."""

from typing import Literal, Self

from pydantic import BaseModel, Field

from .tally import Side, Tally

Verdict = Literal["pass", "fail", "not_enough_traffic"]


class VersionFigures(BaseModel):
    """On the compared images. A figure is null where there are none, or no labels."""

    version: str | None
    ood_rate: float | None = None
    review_rate: float | None = None
    mean_confidence: float | None = None
    accuracy: float | None = None
    ece: float | None = None

    @classmethod
    def of(cls, version: str | None, side: Side, tally: Tally, *, decides: bool) -> Self:
        return cls(
            version=version,
            ood_rate=share(side.flags, tally.images),
            review_rate=share(side.reviews, tally.images) if decides else None,
            mean_confidence=share(side.confidence, tally.images),
            accuracy=share(side.correct, tally.labelled),
            ece=share(sum(map(abs, side.overconfidence)), tally.labelled),
        )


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
    labelled: int = Field(description="Compared images with feedback.")
    serving: VersionFigures
    candidate: VersionFigures
    differences: Differences


def share(part: float, whole: int) -> float | None:
    return part / whole if whole else None
