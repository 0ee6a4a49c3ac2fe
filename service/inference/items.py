"""One image on its way through the scheduler, and the two steps that it takes."""

import asyncio
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from ...models.base.arrays import Activations
from ...models.base.choices import Reason
from ...models.base.errors import ImageError, LaplaceServeError
from ...models.head.head import Scores
from ...models.head.ood.conformal import is_flagged
from ...models.head.ood.reasons import reason_names
from ...models.head.update import same_pictures
from ...models.images.memory import Claim
from ...models.predictor import Predictor
from ...models.results import Prediction
from ..base.errors import EngineDownError, internal_error
from ..base.logs import request_id
from ..registry.health import Health
from ..registry.routing import Traffic
from .memory_claim import NotHereError
from .options import DEFAULT_OPTIONS, Options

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
