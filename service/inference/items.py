"""One image on its way through the scheduler, and the two steps that it takes.

What a caller may choose for one request.

The server's terms for the memory that decoding takes.

What monitoring is told about the images that were scored.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol, Self

import numpy as np

from ...models.base.arguments import UNNAMED, source_name
from ...models.base.backbone import Activations
from ...models.base.choices import Decision, Reason, ReviewReason
from ...models.base.errors import (
    ImageError,
    ImageTooLargeError,
    LaplaceServeError,
    SettingsError,
    quoted,
)
from ...models.head.flag import is_flagged
from ...models.head.head import Scores
from ...models.head.reasons import reason_names
from ...models.head.update import same_pictures
from ...models.images.memory import Budget, Claim
from ...models.predictor import TOP_K, Predictor
from ...models.results import Prediction
from ..base.errors import EngineDownError, InvalidRequestError, internal_error
from ..base.logs import request_id
from ..registry.catalog import Traffic
from ..registry.health import Health


class Options(NamedTuple):
    top_k: int = TOP_K
    false_flag_rate: float | None = None
    source: str = UNNAMED


DEFAULT_OPTIONS = Options()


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


class NotHereError(ImageError):
    """Stops a decoder before it allocates. The image is decoded elsewhere, or not wanted."""


class ServerClaim(Claim):
    """Refuses what can never fit, where offline work would try it alone."""

    def __init__(self, budget: Budget, *, takes_large: bool, is_wanted: Callable[[], bool]) -> None:
        super().__init__(budget)
        self._takes_large, self._is_wanted = takes_large, is_wanted

    def reserve(self, size: int) -> None:
        if size > self.budget.largest:
            raise ImageTooLargeError(
                f"Decoding the image would take {size / 2**20:,.0f} MiB of memory, and the server "
                f"allows one image {self.budget.largest / 2**20:,.0f} MiB. Scale it down first, "
                "or give the server more memory or a higher --max-decode-bytes."
            )
        if size > self.budget.ordinary and not self._takes_large:
            raise NotHereError
        super().reserve(size)
        if not self._is_wanted():  # The wait may have been long.
            raise NotHereError


logger = logging.getLogger(__name__)

# An error is a value here, so that one image's fault cannot interrupt the wait for the others.
Outcome = Prediction | LaplaceServeError


@dataclass(slots=True, eq=False)
class Item:
    """Made and finished on the event loop. Await `outcome` after submitting it."""

    predictor: Predictor
    # An image file, or preprocessed float32 pixels (CHW). None once it is no longer needed.
    image: bytes | np.ndarray | None
    input: str | None = None
    options: Options = DEFAULT_OPTIONS
    traffic: Traffic = "live"
    # The same image for another version with the same network, which is spared running it.
    twin: "Item | None" = field(init=False, default=None)
    activations: Activations | None = field(init=False, default=None)  # its row, for a twin
    # The uploaded file of a live item, if the server keeps flagged images.
    original: bytes | None = field(init=False, default=None)
    sample_rate: float = field(init=False, default=0)  # its chance if it was sampled, else 0
    keeps_reviews: bool = field(init=False, default=False)
    # For monitoring: at the bundle's own false-flag rate, whatever rate the caller asked for.
    is_flagged: bool = field(init=False, default=False)
    ood_reasons: Sequence[Reason] = field(init=False, default=())
    # False for a shadow whose guard has counted the image already, as the other version shares it.
    moves_guard: bool = field(init=False, default=True)
    # A candidate's new head answers it, which must get no credit for a picture that taught it.
    is_on_trial: bool = field(init=False, default=False)
    has_taught: bool = field(init=False, default=False)
    # Noted by the scheduler, on the monotonic clock.
    submitted_at: float = field(init=False, default=0)
    decode_began: float = field(init=False, default=0)
    engine_began: float = field(init=False, default=0)
    decode_seconds: float = field(init=False, default=0)
    queue_seconds: float = field(init=False, default=0)  # both for decoding and for the engine
    inference_seconds: float = field(init=False, default=0)  # of its whole batch
    batch_size: int = field(init=False, default=0)
    request_id: str | None = field(init=False, default_factory=request_id.get)
    outcome: "asyncio.Future[Outcome]" = field(
        init=False, default_factory=lambda: asyncio.get_running_loop().create_future()
    )

    def finish(self, outcome: Outcome) -> None:
        """The first outcome stands. An item that is finished early is dropped unscored."""
        self.image = self.original = None
        if not self.outcome.done():
            self.outcome.set_result(outcome)


def prepare(item: Item, *, max_pixels: int, claim: Claim) -> np.ndarray | LaplaceServeError | None:
    """The decoded image, the reason why there is none, or None if nobody waits for it.

    Raises NotHereError if the claim does, and the item then keeps its image.
    """
    image, item.image = item.image, None
    if image is None or item.outcome.done():
        return None
    preprocessing = item.predictor.preprocessing
    try:
        if isinstance(image, np.ndarray):
            return _checked_pixels(image, preprocessing.shape)
        return preprocessing.decode(image, max_pixels=max_pixels, claim=claim)
    except NotHereError:
        item.image = None if item.outcome.done() else image
        raise
    except ImageError as error:
        return _detached(error)
    except Exception:
        logger.exception("Preparing an image failed", extra={"request_id": item.request_id})
        return internal_error()


def score(items: Sequence[Item], pixels: Sequence[np.ndarray], health: Health) -> list[Outcome]:
    """One engine call for items that share a predictor. Never raises."""
    predictor = items[0].predictor
    if health.is_down(predictor):
        return [EngineDownError(predictor)] * len(items)
    try:
        sources = [item.options.source for item in items]
        answers = predictor.score_sources(batch := predictor.preprocessing.gather(pixels), sources)
        _recognise_taught(items, batch)
        if not (any(scores.finite[row] for scores, row in answers) or health.examine(predictor)):
            return [EngineDownError(predictor)] * len(items)
        return [_outcome(item, *answer) for item, answer in zip(items, answers, strict=True)]
    except Exception:
        if not health.examine(predictor):  # It logs that once, and not for each batch.
            return [EngineDownError(predictor)] * len(items)
        culprit = items[0].request_id if len(items) == 1 else None
        logger.exception("Scoring a batch of %d failed", len(items), extra={"request_id": culprit})
        if len(items) == 1:
            return [internal_error()]
        # One by one, so that only the image at fault fails.
        pairs = zip(items, pixels, strict=True)
        return [score([item], [alone], health)[0] for item, alone in pairs]


def score_twins(items: Sequence[Item], pixels: Sequence[np.ndarray]) -> list[Outcome]:
    """For twins that have their activations, and share a predictor. Never raises."""
    predictor, rows = items[0].predictor, [item.activations for item in items if item.activations]
    try:
        activations = Activations(*map(np.concatenate, zip(*rows, strict=True)))
        sources, batch = (
            [each.options.source for each in items],
            predictor.preprocessing.gather(pixels),
        )
        answers = predictor.score_sources(batch, sources, activations)
        _recognise_taught(items, batch)
        return [_outcome(item, *answer) for item, answer in zip(items, answers, strict=True)]
    except Exception:
        logger.exception("Scoring a shadow failed")
        return [internal_error()] * len(items)


def _recognise_taught(items: Sequence[Item], batch: np.ndarray) -> None:
    predictor = items[0].predictor
    for source in {item.options.source for item in items if item.is_on_trial}:
        if (taught := predictor.for_source(source).head.taught) is not None:
            rows = [row for row, item in enumerate(items) if item.options.source == source]
            found = same_pictures(predictor.preprocessing.pixel_statistics(batch[rows]), taught)
            for row, same in zip(rows, found.tolist(), strict=True):
                items[row].has_taught = same >= 0


def _outcome(item: Item, scores: Scores, row: int) -> Outcome:
    predictor, options = item.predictor.for_source(item.options.source), item.options
    try:
        result = predictor.result(
            scores,
            row,
            input=item.input,
            top_k=options.top_k,
            false_flag_rate=options.false_flag_rate,
        )
    except LaplaceServeError as error:
        return _detached(error)
    item.is_flagged = is_flagged(result["ood_p_value"], predictor.false_flag_rate)
    if item.is_flagged:
        item.ood_reasons = reason_names(scores.reason_strengths[row])
    if item.twin:
        item.twin.activations = Activations(*(part[row : row + 1] for part in scores.activations))
    return result


def _checked_pixels(pixels: np.ndarray, shape: tuple[int, int, int]) -> np.ndarray:
    if pixels.dtype != np.float32 or pixels.shape != shape:
        raise ImageError(
            f"The pixels are {pixels.dtype} of shape {pixels.shape}, "
            f"but the model takes float32 of shape {shape}."
        )
    if not np.isfinite(pixels).all():
        raise ImageError("The pixels hold NaN or infinity. Check the client's preprocessing.")
    return pixels


def _detached(error: LaplaceServeError) -> LaplaceServeError:
    """Without its traceback, whose frames would keep a half-decoded picture in memory."""
    error.__cause__ = error.__context__ = None
    return error.with_traceback(None)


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
