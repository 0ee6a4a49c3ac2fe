"""One inference request, through the same admission, scheduler and deadline as /v1."""

import asyncio
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from starlette.requests import Request
from starlette.responses import Response

from ...models.base.errors import ImageError, LaplaceServeError
from ...models.predictor import Predictor
from ..admission import Ticket
from ..bodies import read_body
from ..core import Core
from ..errors import InvalidRequestError, ServiceError
from ..items import Item, Outcome
from ..options import Options, model_name, read_options, read_query
from ..responses import error_response
from ..waiting import submitted
from .inputs import Image, read_images
from .messages import HEADER_LENGTH
from .outputs import choose_outputs, inference_reply
from .parsing import Parts, parsing_cost, read_request, split_body

# Up to here, parsing on the event loop is quicker than handing the body to a thread.
_INLINE_BYTES = 2**20
# A pixel written out in JSON takes about 20 bytes, so such a body meets its own limit first.
_BODY_BYTES_PER_VALUE = 16
_MIN_VALUE_LIMIT = 2**12


class Inference(NamedTuple):
    id: str | None
    images: list[Image]
    options: Options
    outputs: dict[str, bool]


def read_inference(parts: Parts, predictor: Predictor, max_images: int) -> Inference:
    request = read_request(parts.text)
    given = {name: getattr(request.parameters, name, None) for name in Options._fields}
    options = read_options({k: v for k, v in given.items() if v is not None}, predictor)
    outputs = choose_outputs(request)
    shape = predictor.preprocessing.shape
    images = read_images(request.inputs[0], parts.binary, pixel_shape=shape, max_images=max_images)
    return Inference(request.id, images, options, outputs)


async def infer(core: Core, request: Request) -> Response:
    _refuse_query_options(request)
    with core.admission.ticket() as ticket:
        path = request.path_params
        predictor = await core.models.find(path["name"], path.get("version"))
        inference = await _receive(core, request, ticket, predictor)
        ticket.take(images=len(inference.images))
        items = [_item(predictor, image, inference.options) for image in inference.images]
        inference.images.clear()  # Each file is then freed once it is decoded.
        with submitted(core, items, inference.options.source, request.scope):
            outcomes = [await item.outcome for item in items]
    if error := _overall_error(outcomes, reported="error" in inference.outputs):
        return error_response(request.scope, error)
    return inference_reply(predictor, inference.id, inference.outputs, outcomes)


def _refuse_query_options(request: Request) -> None:
    query = read_query(request.scope["query_string"])
    model_name(query, request.path_params["name"])
    if query.keys() & {*Options._fields, "version"}:
        raise InvalidRequestError(
            'Under /v2, options go in the body\'s "parameters" and a version in the path '
            "(…/versions/VERSION/infer), not in the query."
        )


async def _receive(core: Core, request: Request, ticket: Ticket, predictor: Predictor) -> Inference:
    settings = core.settings
    body = await read_body(request, ticket, settings)
    parts = split_body(body, request.headers.get(HEADER_LENGTH))
    max_values = max(settings.body_limit // _BODY_BYTES_PER_VALUE, _MIN_VALUE_LIMIT)
    count = partial(parsing_cost, parts.text, max_values=max_values)
    cost = count() if len(parts.text) <= _INLINE_BYTES else await asyncio.to_thread(count)
    with Ticket(core.admission) as parsing:
        # At most the whole queue: more would be told to retry for ever.
        parsing.take(size=min(cost, settings.max_queue_bytes - ticket.size))
        read = partial(read_inference, parts, predictor, settings.image_limit)
        return read() if len(body) + cost <= _INLINE_BYTES else await asyncio.to_thread(read)


def _item(predictor: Predictor, image: Image, options: Options) -> Item:
    item = Item(predictor, None, None, options.top_k, options.false_flag_rate)
    if isinstance(image, ImageError):
        item.finish(image)
    else:
        item.image = image
    return item


def _overall_error(outcomes: Sequence[Outcome], *, reported: bool) -> LaplaceServeError | None:
    """Why the whole request fails: no image has an answer, or a failure would go unseen."""
    errors = {i: each for i, each in enumerate(outcomes) if isinstance(each, LaplaceServeError)}
    if not errors or (reported and len(errors) < len(outcomes)):
        return None
    for error in errors.values():
        if isinstance(error, ServiceError) or len(outcomes) == 1:
            return error
    index, error = next(iter(errors.items()))
    hint = " Ask for the output 'error' too, to get the other images' results."
    return type(error)(f"The image at index {index} failed. {error}" + hint * (not reported))
