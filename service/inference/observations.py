"""What monitoring is told about the images that were scored."""

import logging
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, Self

from ...models.base.choices import Decision, Reason
from ...models.predictor import Predictor
from ...models.results import Prediction
from .items import Item

logger = logging.getLogger(__name__)


class Scored(NamedTuple):
    """Flags and reasons are at the bundle's own false-flag rate, whatever the caller asked for."""

    background: bool
    source: str
    is_flagged: bool
    reasons: Sequence[Reason]
    class_index: int
    confidence: float
    p_value: float
    set_size: int
    decision: Decision | None
    seconds: tuple[float, float, float, float]  # in the queue, decoding, in the engine, and in all
    original: tuple[bytes, Prediction] | None  # of a flagged image, if the server keeps those

    @classmethod
    def of(cls, item: Item, result: Prediction) -> Self:
        total = time.monotonic() - item.submitted_at
        return cls(
            item.background,
            item.options.source,
            item.is_flagged,
            item.ood_reasons,
            result["class_index"],
            result["confidence"],
            result["ood_p_value"],
            len(result["prediction_set"]),
            result["decision"],
            (item.queue_seconds, item.decode_seconds, item.inference_seconds, total),
            (item.original, result) if item.original and item.is_flagged else None,
        )


# Told of each batch on the event loop, just before its items are finished.
Observer = Callable[[Predictor, Sequence[Scored]], None]


class Recorder(Protocol):
    observers: Sequence[Observer]

    def count_image_errors(self, predictor: Predictor, codes: Sequence[str], /) -> None: ...


def notify(observers: Sequence[Observer], predictor: Predictor, batch: Sequence[Scored]) -> None:
    for observer in observers:
        try:
            observer(predictor, batch)
        except Exception:  # Monitoring must not cost anyone an answer.
            logger.exception("Recording a batch failed")
