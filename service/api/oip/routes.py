"""The routes under /v2, but for the server's health."""

from typing import Annotated

from fastapi import APIRouter, Body, Depends, Header
from starlette.requests import Request
from starlette.responses import Response

from ...base.settings import Settings
from ...http.drain import Drain
from ...http.openapi import (
    EXAMPLE_IMAGE,
    FILE,
    UPLOAD_ERRORS,
    PlainError,
    add_upload_route,
    documents_name,
    error_replies,
)
from ...inference.scorer import Scorer
from ...registry.catalog import ModelFinder, Models
from .inference import infer
from .messages import (
    HEADER_LENGTH,
    InferenceReply,
    InferenceRequest,
    ModelMetadata,
    ModelReadiness,
    ServerMetadata,
)
from .metadata import describe_model, describe_server

_TAG = "open inference protocol"
_LENGTH = "The length of the JSON, if binary tensors follow it."
_EXAMPLE = {"name": "image", "datatype": "BYTES", "shape": [1], "data": [EXAMPLE_IMAGE]}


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
        return await infer(request, settings, models, scorer)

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
