"""One inference request, from its body to its reply."""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from starlette.requests import Request
from starlette.responses import Response

from ....models.base.errors import LaplaceServeError
from ....models.predictor import Predictor
from ...base.errors import InvalidRequestError, ServiceError
from ...base.settings import Settings
from ...http.bodies import read_body, until_client_leaves
from ...http.query import model_name, read_query
from ...http.responses import error_response
from ...inference.admission import Ticket
from ...inference.items import Outcome
from ...inference.options import Options, read_options
from ...inference.scorer import Image, Scorer
from ...registry.catalog import ModelFinder
from ...registry.routing import TRIAL_HEADER, Route
from .inputs import read_images
from .messages import HEADER_LENGTH, InferenceRequest
from .outputs import choose_outputs, inference_reply
from .parsing import parsing_cost, read_request, split_body

# Up to here, parsing on the event loop is quicker than handing the body to a thread.
INLINE_BYTES = 2**20
# A pixel written out in JSON takes about 20 bytes, so such a body meets its own limit first.
_BODY_BYTES_PER_VALUE = 16
_MIN_VALUE_LIMIT = 2**12


class Inference(NamedTuple):
    id: str | None
    images: list[Image]
    options: Options
    outputs: dict[str, bool]


Reply = Callable[[Predictor, str | None, dict[str, bool], Sequence[Outcome]], Response]


def read_inference(
    request: InferenceRequest, binary: memoryview, predictor: Predictor, max_images: int
) -> Inference:
    given = {name: getattr(request.parameters, name, None) for name in Options._fields}
    options = read_options({k: v for k, v in given.items() if v is not None}, predictor)
    outputs = choose_outputs(request)
    shape = predictor.preprocessing.shape
    images = read_images(request.inputs[0], binary, pixel_shape=shape, max_images=max_images)
    return Inference(request.id, [Image(None, each) for each in images], options, outputs)


async def infer(
    request: Request, settings: Settings, models: ModelFinder, scorer: Scorer
) -> Response:
    _refuse_query_options(request)
    with scorer.admission.ticket() as ticket:
        path = request.path_params
        offer = await models.offer(path["name"], path.get("version"))
        route = offer.route(is_trial=TRIAL_HEADER in request.headers)
        inference = await _receive(request, settings, ticket, route.usual)
        return await answer(request, inference, route, ticket, scorer, inference_reply)


async def answer(
    request: Request,
    inference: Inference,
    route: Route,
    ticket: Ticket,
    scorer: Scorer,
    reply: Reply,
) -> Response:
    """All that follows the reading of a request, over REST and over gRPC."""
    ticket.take(images=len(inference.images))
    has_pixels = isinstance(inference.images[0].content, np.ndarray)
    route = route.suited_to(
        inference.options.false_flag_rate, inference.options.source, has_pixels=has_pixels
    )
    leaves = partial(until_client_leaves, request)
    outcomes = await scorer.score(inference.images, route, inference.options, disconnect=leaves)
    if error := _overall_error(outcomes, reported="error" in inference.outputs):
        return error_response(request.scope, error)
    return reply(route.predictor, inference.id, inference.outputs, outcomes)


def _refuse_query_options(request: Request) -> None:
    query = read_query(request.scope["query_string"])
    model_name(query, request.path_params["name"])
    if query.keys() & {*Options._fields, "version"}:
        raise InvalidRequestError(
            'Under /v2, options go in the body\'s "parameters" and a version in the path '
            "(…/versions/VERSION/infer), not in the query."
        )


async def _receive(
    request: Request, settings: Settings, ticket: Ticket, predictor: Predictor
) -> Inference:
    body = await read_body(request, ticket, settings.body_limit, settings.upload_timeout)
    parts = split_body(body, request.headers.get(HEADER_LENGTH))
    max_values = max(settings.body_limit // _BODY_BYTES_PER_VALUE, _MIN_VALUE_LIMIT)
    count = partial(parsing_cost, parts.text, max_values=max_values)
    cost = count() if len(parts.text) <= INLINE_BYTES else await asyncio.to_thread(count)

    def read() -> Inference:
        message = read_request(parts.text)
        return read_inference(message, parts.binary, predictor, settings.image_limit)

    with Ticket(ticket.admission) as parsing:
        # At most the whole queue: more would be told to retry for ever.
        parsing.take(size=min(cost, settings.max_queue_bytes - ticket.size))
        return read() if len(body) + cost <= INLINE_BYTES else await asyncio.to_thread(read)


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
