"""What GET /v1/models/{name}/candidate answers."""

from typing import Self

from pydantic import BaseModel, Field

from ....models.base.arrays import Ints
from ....models.comparison.paired import ece_terms
from ....models.comparison.versions import Answers
from .tally import Side
from .verdict import Verdict


class VersionFigures(BaseModel):
    """On the compared images. A figure is null where there are none, or no labels."""

    version: str | None
    ood_rate: float | None = None
    review_rate: float | None = None
    mean_confidence: float | None = None
    accuracy: float | None = None
    ece: float | None = None

    @classmethod
    def of(
        cls,
        version: str | None,
        side: Side,
        images: int,
        labelled: Answers,
        labels: Ints,
        *,
        decides: bool,
    ) -> Self:
        correct = labelled.predicted == labels
        return cls(
            version=version,
            ood_rate=share(side.flags, images),
            review_rate=share(side.reviews, images) if decides else None,
            mean_confidence=share(side.confidence, images),
            accuracy=share(int(correct.sum()), len(labels)),
            ece=share(float(ece_terms(labelled.confidence, correct).sum()), len(labels)),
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
    labelled: int = Field(description="Compared images with feedback, which did not teach it.")
    serving: VersionFigures
    candidate: VersionFigures
    differences: Differences


def share(part: float, whole: int) -> float | None:
    return part / whole if whole else None
