"""What goes into scoring and what comes out: options, images, and what monitoring is told."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from ...models.base.arguments import UNNAMED, source_name
from ...models.base.choices import Decision, Reason, ReviewReason
from ...models.base.errors import LaplaceServeError, SettingsError, quoted
from ...models.head.head import Scores
from ...models.predictor import TOP_K, Predictor
from ...models.results import Prediction
from ..base.errors import InvalidRequestError
from ..base.logs import request_id
from ..registry.catalog import Traffic

logger = logging.getLogger(__name__)

# An error is a value here, so that one image's fault cannot interrupt the wait for the others.
Outcome = Prediction | LaplaceServeError


class Options(NamedTuple):
    """What a caller may choose for one request."""

    top_k: int = TOP_K
    false_flag_rate: float | None = None
    source: str = UNNAMED


def read_options(given: dict[str, Any], predictor: Predictor) -> Options:
    """`given` holds text from a query string or a form, or values from JSON."""
    try:
        source = source_name(given["source"]) if "source" in given else UNNAMED
    except ValueError as error:
        raise InvalidRequestError(f"{error}.") from None
    top_k, rate, predictor = TOP_K, None, predictor.for_source(source)
    if "top_k" in given:
        number = _number(given, "top_k")
        if not (number >= 0 and number.is_integer()):
            raise InvalidRequestError(f"top_k is {number:g}, but must be a whole number from 0 up.")
        top_k = int(min(number, len(predictor.classes)))
    if "false_flag_rate" in given:
        rate = _number(given, "false_flag_rate")
        try:
            predictor.check_rate(rate)
        except SettingsError as error:
            raise InvalidRequestError(str(error)) from None
    return Options(top_k, rate, source)


def _number(given: dict[str, Any], name: str) -> float:
    value = given[name]
    if type(value) in (str, int, float):
        with suppress(ValueError):
            return float(value)
    raise InvalidRequestError(f"{name} is {quoted(value)}, but must be a number.")


@dataclass(slots=True, eq=False)
class Item:
    """One image on its way through the scheduler. Await `outcome` after submitting it.

    It is made and finished on the event loop.
    """

    predictor: Predictor
    # An image file, or preprocessed float32 pixels (CHW). None once it is no longer needed.
    image: bytes | np.ndarray | None
    input: str | None = None
    options: Options = field(default_factory=Options)
    traffic: Traffic = "live"
    # The same image for another version with the same network, which is spared running it.
    shadow: "Item | None" = None
    reuses: tuple[Scores, int] | None = None  # for such a shadow: the first's scores, and its row
    # The uploaded file of a live item, if the server keeps flagged images.
    original: bytes | None = None
    sample_rate: float = 0  # its chance if it was sampled, else 0
    keeps_reviews: bool = False
    # For monitoring: at the bundle's own false-flag rate, whatever rate the caller asked for.
    is_flagged: bool = False
    ood_reasons: Sequence[Reason] = ()
    # False for a shadow whose guard has counted the image already, as the other version shares it.
    moves_guard: bool = True
    # A candidate's new head answers it, which must get no credit for a picture that taught it.
    is_on_trial: bool = False
    has_taught: bool = False
    # Noted by the scheduler, on the monotonic clock.
    submitted_at: float = 0
    decode_began: float = 0
    engine_began: float = 0
    decode_seconds: float = 0
    queue_seconds: float = 0  # both for decoding and for the engine
    inference_seconds: float = 0  # of its whole batch
    batch_size: int = 0
    request_id: str | None = field(default_factory=request_id.get)
    outcome: "asyncio.Future[Outcome]" = field(
        default_factory=lambda: asyncio.get_running_loop().create_future()
    )

    def finish(self, outcome: Outcome) -> None:
        """The first outcome stands. An item that is finished early is dropped unscored."""
        self.image = self.original = self.reuses = None
        if not self.outcome.done():
            self.outcome.set_result(outcome)

    def error(self) -> LaplaceServeError | None:
        """Of a finished item. One whose caller was cancelled has none."""
        outcome = None if self.outcome.cancelled() else self.outcome.result()
        return outcome if isinstance(outcome, LaplaceServeError) else None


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


# Told of each batch on the event loop, just before its items are finished.
Observer = Callable[[Predictor, Sequence[Scored]], None]


def notify(observers: Sequence[Observer], predictor: Predictor, batch: Sequence[Scored]) -> None:
    for observer in observers:
        try:
            observer(predictor, batch)
        except Exception:  # Monitoring must not cost anyone an answer.
            logger.exception("Recording a batch failed")
