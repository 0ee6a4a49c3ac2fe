"""Turns the times that the scheduler noted on a request's items into spans."""

import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from ...models.base.errors import ImageError, LaplaceServeError
from .items import Item

if TYPE_CHECKING:
    from ..tracing.spans import Attributes, Trace

_MOST_IMAGES = 8  # of one request, with up to four spans each


def add_spans(trace: "Trace", items: Sequence[Item]) -> None:
    """For items that are finished. A large batch is shown by images from its first to its last."""
    predictor, now = items[0].predictor, time.monotonic()
    trace.describe(
        {
            "laplace_serve.model": predictor.name,
            "laplace_serve.version": predictor.version,
            "laplace_serve.images": len(items),
        }
    )
    engine_calls = set[float]()
    for index in {round(n * (len(items) - 1) / (_MOST_IMAGES - 1)) for n in range(_MOST_IMAGES)}:
        item = items[index]
        outcome = None if item.outcome.cancelled() else item.outcome.result()
        code = outcome.code if isinstance(outcome, LaplaceServeError) else None
        steps = list(_steps(item, index, is_refused=isinstance(outcome, ImageError)))
        for number, (name, began, ended, attributes) in enumerate(steps, 1):
            if name == "engine":
                if began in engine_calls:  # Images of one batch share its span.
                    continue
                engine_calls.add(began)
            fault = code if number == len(steps) else None
            trace.add_step(name, began, ended or now, attributes, fault)


def _steps(
    item: Item, index: int, *, is_refused: bool
) -> Iterator[tuple[str, float, float, "Attributes"]]:
    """As far as it came. An end of 0 marks the step in which the request gave it up."""
    image = {"laplace_serve.image": index}
    decode_began, engine_began = item.decode_began, item.engine_began
    decoded = item.decode_seconds and decode_began + item.decode_seconds
    if is_refused and not decode_began:
        return
    yield "queue", item.submitted_at, decode_began, image | {"laplace_serve.waits_for": "decode"}
    if decode_began:
        yield "decode", decode_began, decoded, image
    if decoded and (engine_began or not is_refused):
        yield "queue", decoded, engine_began, image | {"laplace_serve.waits_for": "engine"}
    if engine_began:
        scored = item.inference_seconds and engine_began + item.inference_seconds
        yield "engine", engine_began, scored, {"laplace_serve.batch_size": item.batch_size}
