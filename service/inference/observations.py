"""What monitoring is told about the images that were scored."""

import logging
import time
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, Protocol, Self

from ...models.base.choices import Decision, Reason, ReviewReason
from ...models.predictor import Predictor
from ...models.results import Prediction
from ..registry.routing import Traffic
from .items import Item

logger = logging.getLogger(__name__)


class Scored(NamedTuple):
    """Flags and reasons are at the bundle's own false-flag rate, whatever the caller asked for."""

    traffic: Traffic
    source: str
    is_flagged: bool
    reasons: Sequence[Reason]
    class_index: int
    confidence: float
    p_value: float
    set_size: int
    decision: Decision | None
    review_reason: ReviewReason | None
    seconds: tuple[float, float, float, float]  # in the queue, decoding, in the engine, and in all
    sample_rate: float  # its chance if it was sampled, else 0
    original: tuple[bytes, Prediction] | None  # if the server keeps such images

    @classmethod
    def of(cls, item: Item, result: Prediction) -> Self:
        total = time.monotonic() - item.submitted_at
        is_doubtful = item.keeps_reviews and result["decision"] == "review"
        is_kept = item.is_flagged or item.sample_rate or is_doubtful
        return cls(
            item.traffic,
            item.options.source,
            item.is_flagged,
            item.ood_reasons,
            result["class_index"],
            result["confidence"],
            result["ood_p_value"],
            len(result["prediction_set"]),
            result["decision"],
            result["review_reason"],
            (item.queue_seconds, item.decode_seconds, item.inference_seconds, total),
            item.sample_rate,
            (item.original, result) if item.original and is_kept else None,
        )


class Answer(NamedTuple):
    class_index: int
    confidence: float
    is_flagged: bool
    decision: Decision | None


class Pair(NamedTuple):
    """Two versions' answers to one image."""

    id: str  # of the one that the caller got
    serving: Answer
    candidate: Answer
    source: str
    has_taught: bool = False  # The candidate has learnt from this picture.


# "dropped" spares the server, and "failed" is the candidate's fault.
Comparison = Pair | Literal["dropped", "failed"]


class Compared(NamedTuple):
    model: str
    serving: str  # a version, as is the next
    candidate: str


# Told of each batch on the event loop, just before its items are finished.
Observer = Callable[[Predictor, Sequence[Scored]], None]


class Recorder(Protocol):
    observers: Sequence[Observer]

    def count_image_errors(
        self, predictor: Predictor, source: str, codes: Sequence[str], /
    ) -> None: ...

    def compare(self, compared: Compared, pair: Comparison, /) -> None: ...


def notify(observers: Sequence[Observer], predictor: Predictor, batch: Sequence[Scored]) -> None:
    for observer in observers:
        try:
            observer(predictor, batch)
        except Exception:  # Monitoring must not cost anyone an answer.
            logger.exception("Recording a batch failed")
