"""The Open Inference Protocol, version 2: the routes under /v2, and what gRPC shares with them."""

import asyncio
import json
from collections.abc import Callable, Sequence
from functools import partial
from importlib.metadata import version
from typing import Annotated, NamedTuple

import numpy as np
from fastapi import APIRouter, Body, Depends, Header
from starlette.requests import Request
from starlette.responses import Response

from ...models.base.errors import LaplaceServeError
from ...models.predictor import Predictor
from ..base.errors import InvalidRequestError, ServiceError
from ..base.settings import Settings
from ..http.middleware import Drain
from ..http.responses import (
    EXAMPLE_IMAGE,
    FILE,
    UPLOAD_ERRORS,
    PlainError,
    add_upload_route,
    documents_name,
    error_replies,
    error_response,
)
from ..http.uploads import model_name, read_body, read_query, until_client_leaves
from ..inference.capacity import Ticket
from ..inference.items import Options, Outcome, read_options
from ..inference.scorer import Image, Scorer
from ..registry.catalog import TRIAL_HEADER, ModelFinder, Models, Route
from .oip_tensors import (
    HEADER_LENGTH,
    InferenceReply,
    InferenceRequest,
    ModelMetadata,
    ModelReadiness,
    ServerMetadata,
    choose_outputs,
    describe_inputs,
    describe_outputs,
    inference_reply,
    parsing_cost,
    read_images,
    read_request,
    split_body,
)

# Up to here, parsing on the event loop is quicker than handing the body to a thread.
INLINE_BYTES = 2**20
# A pixel written out in JSON takes about 20 bytes, so such a body meets its own limit first.
_BODY_BYTES_PER_VALUE = 16
_MIN_VALUE_LIMIT = 2**12
# The protocol's name for ONNX, which is how a bundle holds its network, whatever engine runs it.
_PLATFORM = "onnx_onnxv1"
_TAG = "open inference protocol"
_LENGTH = "The length of the JSON, if binary tensors follow it."
_EXAMPLE = {"name": "image", "datatype": "BYTES", "shape": [1], "data": [EXAMPLE_IMAGE]}
Reply = Callable[[Predictor, str | None, dict[str, bool], Sequence[Outcome]], Response]


class Inference(NamedTuple):
    id: str | None
    images: list[Image]
    options: Options
    outputs: dict[str, bool]


def _documents_version(name: str, version: str) -> None: ...


def _documents_tensors(
    body: Annotated[InferenceRequest, Body(examples=[{"inputs": [_EXAMPLE]}])],
    length: Annotated[int | None, Header(alias=HEADER_LENGTH, ge=1, description=_LENGTH)] = None,
) -> None: ...


# Each route of a model comes twice: its path, the end of its operation id, and its parameters.
_MODEL_PATHS = (
    ("/v2/models/{name}", "", documents_name),
    ("/v2/models/{name}/versions/{version}", "_with_version", _documents_version),
)


def inference_routes(settings: Settings, models: ModelFinder, scorer: Scorer) -> APIRouter:
    async def score_tensor(request: Request) -> Response:
        _refuse_query_options(request)
        with scorer.admission.ticket() as ticket:
            path = request.path_params
            selection = await models.select(path["name"], path.get("version"))
            route = selection.route(is_trial=TRIAL_HEADER in request.headers)
            inference = await _receive(request, settings, ticket, route.primary)
            return await answer(request, inference, route, ticket, scorer, inference_reply)

    router = APIRouter(tags=[_TAG])
    success = {
        "description": "One element an image in each output.",
        "headers": {HEADER_LENGTH: {"description": _LENGTH, "schema": {"type": "integer"}}},
        "content": {"application/octet-stream": {"schema": FILE}},
    }
    for path, suffix, parameters in _MODEL_PATHS:
        add_upload_route(
            router,
            f"{path}/infer",
            score_tensor,
            [parameters, _documents_tensors],
            {"application/octet-stream": FILE},
            operation_id=f"v2_infer{suffix}",
            summary="Score a tensor of images",
            response_model=InferenceReply,
            responses={200: success} | error_replies(*UPLOAD_ERRORS, 503, 504, model=PlainError),
        )
    return router


def metadata_routes(models: Models, drain: Drain) -> APIRouter:
    router = APIRouter(tags=[_TAG])

    @router.get("/v2", operation_id="v2_server_metadata")
    async def server_metadata() -> ServerMetadata:
        return describe_server()

    async def model_metadata(request: Request) -> ModelMetadata:
        return describe_model(models, await models.find(**request.path_params))

    async def model_ready(request: Request, response: Response) -> ModelReadiness:
        predictor = await models.find(**request.path_params)
        is_ready = models.can_score(predictor) and not drain.has_begun
        response.status_code = 200 if is_ready else 503
        return ModelReadiness(name=predictor.name, ready=is_ready)

    errors = error_replies(404, 422, 503, model=PlainError)
    unready = errors | error_replies(503, model=ModelReadiness | PlainError)
    for path, suffix, parameters in _MODEL_PATHS:
        for ending, endpoint, responses in (
            ("", model_metadata, errors),
            ("/ready", model_ready, unready),
        ):
            router.add_api_route(
                path + ending,
                endpoint,
                dependencies=[Depends(parameters)],
                operation_id=f"v2_{endpoint.__name__}{suffix}",
                responses=responses,
            )
    return router


def read_inference(
    request: InferenceRequest, binary: memoryview, predictor: Predictor, max_images: int
) -> Inference:
    given = {name: getattr(request.parameters, name, None) for name in Options._fields}
    options = read_options({k: v for k, v in given.items() if v is not None}, predictor)
    outputs = choose_outputs(request)
    shape = predictor.preprocessing.shape
    images = read_images(request.inputs[0], binary, pixel_shape=shape, max_images=max_images)
    return Inference(request.id, [Image(None, each) for each in images], options, outputs)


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


def describe_server() -> ServerMetadata:
    name, extensions = "laplace-serve", ["binary_tensor_data", "parameters"]
    return ServerMetadata(name=name, version=version(name), extensions=extensions)


def describe_model(models: Models, predictor: Predictor) -> ModelMetadata:
    image, pixels = describe_inputs(predictor.preprocessing.shape)
    properties = {
        "classes": predictor.manifest.with_all_classes().classes,
        "heads": {source: predictor.head_version(source) for source in predictor.source_heads},
    }
    return ModelMetadata(
        name=predictor.name,
        versions=models.versions(predictor.name),
        platform=_PLATFORM,
        inputs=[image],
        alternative_inputs=[pixels],
        outputs=describe_outputs(),
        properties={name: json.dumps(value) for name, value in properties.items()},
    )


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
    text, binary = split_body(body, request.headers.get(HEADER_LENGTH))
    max_values = max(settings.body_limit // _BODY_BYTES_PER_VALUE, _MIN_VALUE_LIMIT)
    count = partial(parsing_cost, text, max_values=max_values)
    cost = count() if len(text) <= INLINE_BYTES else await asyncio.to_thread(count)

    def read() -> Inference:
        return read_inference(read_request(text), binary, predictor, settings.image_limit)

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
