"""The Open Inference Protocol, version 2: the routes under /v2, and what gRPC shares with them."""

import json
from collections.abc import Sequence
from functools import partial
from importlib.metadata import version
from typing import Annotated, Any, NamedTuple

import numpy as np
import orjson
from fastapi import APIRouter, Body, Depends, Header
from pydantic import BaseModel, Field
from starlette.requests import Request
from starlette.responses import Response

from ...models.base.errors import LaplaceServeError
from ...models.predictor import Predictor
from ..base.errors import InvalidRequestError, ServiceError
from ..base.settings import Settings
from ..http import responses
from ..http.middleware import Drain
from ..http.responses import EXAMPLE_IMAGE, FILE, UPLOAD_ERRORS, PlainError, error_replies
from ..http.uploads import read_body, read_query, run_parser, until_client_leaves
from ..inference.items import Options, Outcome, read_options
from ..inference.scorer import Image, Scorer, Ticket
from ..registry.catalog import TRIAL_HEADER, ModelFinder, Models, Route
from . import oip_tensors as tensors
from .oip_tensors import HEADER_LENGTH, InferenceRequest, TensorMetadata

# A pixel written out in JSON takes about 20 bytes, so such a body meets its own limit first.
_BODY_BYTES_PER_VALUE = 16
_MIN_VALUE_LIMIT = 2**12
# The protocol's name for ONNX, which is how a bundle holds its network, whatever engine runs it.
_PLATFORM = "onnx_onnxv1"
_TAG = "open inference protocol"
_LENGTH = "The length of the JSON, if binary tensors follow it."
_EXAMPLE = {"name": "image", "datatype": "BYTES", "shape": [1], "data": [EXAMPLE_IMAGE]}


class ServerMetadata(BaseModel):
    name: str
    version: str
    extensions: list[str]


class ModelMetadata(BaseModel):
    name: str
    versions: list[str] = Field(description="The serving version first.")
    platform: str
    inputs: list[TensorMetadata] = Field(description="What a request must hold.")
    alternative_inputs: list[TensorMetadata] = Field(
        description="Each may be sent in place of `inputs`. The protocol has no such field."
    )
    outputs: list[TensorMetadata]
    properties: dict[str, str] = Field(
        description="In JSON: `classes` by `class_index`, and `heads`: their versions by source."
    )


class ModelReadiness(BaseModel):
    name: str
    ready: bool


class Inference(NamedTuple):
    id: str | None
    images: list[Image]
    options: Options
    outputs: dict[str, bool]  # by name, whether to send it as a binary tensor


def _documents_version(name: str, version: str) -> None: ...


def _documents_tensors(
    body: Annotated[InferenceRequest, Body(examples=[{"inputs": [_EXAMPLE]}])],
    length: Annotated[int | None, Header(alias=HEADER_LENGTH, ge=1, description=_LENGTH)] = None,
) -> None: ...


# Each route of a model comes twice: its path, the end of its operation id, and its parameters.
_MODEL_PATHS = (
    ("/v2/models/{name}", "", responses.documents_name),
    ("/v2/models/{name}/versions/{version}", "_with_version", _documents_version),
)


def inference_routes(settings: Settings, models: ModelFinder, scorer: Scorer) -> APIRouter:
    async def score_tensor(request: Request) -> Response:
        path = request.path_params
        if read_query(request.scope["query_string"], path["name"]).keys() - {"model", "input"}:
            raise InvalidRequestError(
                'Under /v2, options go in the body\'s "parameters" and a version in the path '
                "(…/versions/VERSION/infer), not in the query."
            )
        with scorer.admission.ticket() as ticket:
            selection = await models.select(path["name"], path.get("version"))
            route = selection.route(is_trial=TRIAL_HEADER in request.headers)
            inference = await _receive(request, settings, ticket, route.primary)
            reply = await answer(request, inference, route, ticket, scorer)
        return _as_response(reply, inference.outputs)

    router = APIRouter(tags=[_TAG])
    success = {
        "description": "One element an image in each output.",
        "headers": {HEADER_LENGTH: {"description": _LENGTH, "schema": {"type": "integer"}}},
        "content": {"application/octet-stream": {"schema": FILE}},
    }
    for path, suffix, parameters in _MODEL_PATHS:
        responses.add_upload_route(
            router,
            f"{path}/infer",
            score_tensor,
            [parameters, _documents_tensors],
            {"application/octet-stream": FILE},
            operation_id=f"v2_infer{suffix}",
            summary="Score a tensor of images",
            response_model=tensors.InferenceReply,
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
        get = partial(router.get, dependencies=[Depends(parameters)])
        get(path, operation_id=f"v2_model_metadata{suffix}", responses=errors)(model_metadata)
        get(f"{path}/ready", operation_id=f"v2_model_ready{suffix}", responses=unready)(model_ready)
    return router


def read_inference(
    request: InferenceRequest, binary: memoryview, predictor: Predictor, max_images: int
) -> Inference:
    given = {name: getattr(request.parameters, name, None) for name in Options._fields}
    options = read_options({k: v for k, v in given.items() if v is not None}, predictor)
    outputs, shape = tensors.choose_outputs(request), predictor.preprocessing.shape
    images = tensors.read_images(request.inputs[0], binary, shape, max_images)
    return Inference(request.id, [Image(None, each) for each in images], options, outputs)


async def answer(
    request: Request, inference: Inference, route: Route, ticket: Ticket, scorer: Scorer
) -> dict[str, Any]:
    """Scores the images, for REST or gRPC. The reply is an InferenceReply with all its `data`."""
    id, images, options, outputs = inference
    ticket.take(images=len(images))
    has_pixels = isinstance(images[0].content, np.ndarray)
    route = route.suited_to(options.false_flag_rate, options.source, has_pixels=has_pixels)
    outcomes = await scorer.score(images, route, options, partial(until_client_leaves, request))
    if error := _overall_error(outcomes, reported="error" in outputs):
        raise error
    reply = {
        "model_name": route.predictor.name,
        "model_version": route.predictor.version,
        "outputs": [tensors.output_tensor(name, outcomes) for name in outputs],
    }
    return reply if id is None else reply | {"id": id}


def describe_server() -> ServerMetadata:
    name, extensions = "laplace-serve", ["binary_tensor_data", "parameters"]
    return ServerMetadata(name=name, version=version(name), extensions=extensions)


def describe_model(models: Models, predictor: Predictor) -> ModelMetadata:
    pixel_shape = [-1, *predictor.preprocessing.shape]
    properties = {
        "classes": predictor.manifest.with_all_classes().classes,
        "heads": {source: predictor.head_version(source) for source in predictor.source_heads},
    }
    return ModelMetadata(
        name=predictor.name,
        versions=models.versions(predictor.name),
        platform=_PLATFORM,
        inputs=[TensorMetadata(name="image", datatype="BYTES", shape=[-1])],
        alternative_inputs=[TensorMetadata(name="pixels", datatype="FP32", shape=pixel_shape)],
        outputs=[
            TensorMetadata(name=name, datatype=datatype, shape=[-1])
            for name, (datatype, _) in tensors.OUTPUTS.items()
        ],
        properties={name: json.dumps(value) for name, value in properties.items()},
    )


async def _receive(
    request: Request, settings: Settings, ticket: Ticket, predictor: Predictor
) -> Inference:
    body = await read_body(request, ticket, settings.body_limit, settings.upload_timeout)
    text, binary = tensors.split_body(body, request.headers.get(HEADER_LENGTH))
    max_values = max(settings.body_limit // _BODY_BYTES_PER_VALUE, _MIN_VALUE_LIMIT)
    cost = await run_parser(len(text), tensors.parsing_cost, text, max_values)

    def read() -> Inference:
        return read_inference(tensors.read_request(text), binary, predictor, settings.image_limit)

    with Ticket(ticket.admission) as parsing:
        # At most the whole queue: more would be told to retry for ever.
        parsing.take(size=min(cost, settings.max_queue_bytes - ticket.size))
        return await run_parser(len(body) + cost, read)


def _as_response(reply: dict[str, Any], is_binary: dict[str, bool]) -> Response:
    binaries = []
    for tensor in reply["outputs"]:
        if is_binary[tensor["name"]]:
            binaries.append(tensors.binary_tensor(tensor["datatype"], tensor.pop("data")))
            tensor["parameters"] = {"binary_data_size": len(binaries[-1])}
    if not binaries:
        return responses.json_response(reply)
    text = orjson.dumps(reply)
    headers = {HEADER_LENGTH: str(len(text))}
    return Response(b"".join([text, *binaries]), 200, headers, "application/octet-stream")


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
