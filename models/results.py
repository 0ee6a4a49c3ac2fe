"""The answer for one image, the same over HTTP, in result files and in Python."""

from typing_extensions import TypedDict  # pydantic needs this one before Python 3.12

from .base.choices import Decision, GuardState, Reason, ReviewReason
from .base.errors import LaplaceServeError


class ClassProbability(TypedDict):
    label: str
    class_index: int
    probability: float


class Uncertainty(TypedDict):
    """`entropy` of the probabilities in nats; `logit_std` of a difference between two logits."""

    entropy: float
    logit_std: float


class Prediction(TypedDict):
    """The network's own label, a calibrated confidence in it, and the out-of-distribution flag."""

    id: str
    input: str | None
    label: str
    class_index: int
    confidence: float
    map_confidence: float
    ood: bool
    ood_p_value: float
    ood_score: float
    ood_signals: dict[str, float]
    unusual_signals: list[str]
    top: list[ClassProbability]
    prediction_set: list[str]
    uncertainty: Uncertainty
    model: str
    version: str
    decision: Decision | None  # None for a bundle with no --max-error
    ood_reasons: list[Reason]  # empty unless `ood`
    review_reason: ReviewReason | None  # None unless `decision` is "review"


class Problem(TypedDict):
    code: str
    message: str


class Failure(TypedDict):
    """Stands in a batch in place of an image that could not be scored."""

    input: str | None
    error: Problem


def send_to_review(result: Prediction, guard: GuardState) -> None:
    """Unless its source is trusted, or the bundle makes no decisions. The audit comes first."""
    if (
        guard != "trusted"
        and result["decision"]
        and result["review_reason"] != "errors_over_budget"
    ):
        result["decision"], result["review_reason"] = "review", guard


def failure(input: str | None, error: LaplaceServeError) -> Failure:
    return {"input": input, "error": {"code": error.code, "message": str(error)}}
