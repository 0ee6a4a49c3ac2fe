"""The routes under /v2."""

from collections.abc import Callable
from typing import Any

from fastapi import FastAPI
from starlette.requests import Request
from starlette.responses import Response

from ..core import Core
from ..predictions import PlainRoute
from ..probes import NOT_LIVE, Liveness, Readiness, liveness, readiness
from .inference import infer
from .inputs import describe_inputs
from .messages import ModelMetadata, ModelReadiness, PlainError, ServerMetadata
from .openapi import TAGS, describe_inference, path_parameters, plain_errors
from .outputs import describe_outputs

# The protocol's name for ONNX, which is how a bundle holds its network, whatever engine runs it.
_PLATFORM = "onnx_onnxv1"


def add_inference_routes(app: FastAPI, core: Core) -> None:
    _add_model_routes(app, core, versioned=False)
    _add_model_routes(app, core, versioned=True)

    @app.get("/v2", tags=TAGS, operation_id="v2_server_metadata")
    async def server_metadata() -> ServerMetadata:
        extensions = ["binary_tensor_data", "parameters"]
        return ServerMetadata(name=app.title, version=app.version, extensions=extensions)

    @app.get("/v2/health/live", tags=TAGS, operation_id="v2_server_live", responses=NOT_LIVE)
    async def server_live(response: Response) -> Liveness:
        return liveness(core, response)

    @app.get(
        "/v2/health/ready",
        tags=TAGS,
        operation_id="v2_server_ready",
        responses={503: {"model": Readiness, "description": "Shutting down, or a model is down."}},
    )
    async def server_ready(response: Response) -> Readiness:
        """Whether all models are ready, as the protocol has it. /readyz asks for only one."""
        serving = [rollout.serving for rollout in core.models.rollouts()]
        return readiness(core, response, can_score=all(map(core.models.can_score, serving)))


def _add_model_routes(app: FastAPI, core: Core, *, versioned: bool) -> None:
    prefix = "/v2/models/{name}" + "/versions/{version}" * versioned

    async def model_infer(request: Request) -> Response:
        return await infer(core, request)

    app.router.add_api_route(
        f"{prefix}/infer",
        model_infer,
        methods=["POST"],
        route_class_override=PlainRoute,
        **describe_inference(versioned=versioned),
    )

    def get(path: str, name: str, responses: dict[int | str, Any]) -> Callable[..., Any]:
        return app.get(
            prefix + path,
            tags=TAGS,
            operation_id=f"v2_{name}" + "_with_version" * versioned,
            responses=plain_errors(404, 503) | responses,
            openapi_extra={"parameters": path_parameters(versioned=versioned)},
        )

    @get("", "model_metadata", {})
    async def model_metadata(request: Request) -> ModelMetadata:
        name = request.path_params["name"]
        predictor = await core.models.find(name, request.path_params.get("version"))
        image, pixels = describe_inputs(predictor.preprocessing.shape)
        return ModelMetadata(
            name=predictor.name,
            versions=core.models.versions(name),
            platform=_PLATFORM,
            inputs=[image],
            alternative_inputs=[pixels],
            outputs=describe_outputs(),
        )

    unready = plain_errors(503)[503] | {"model": ModelReadiness | PlainError}

    @get("/ready", "model_ready", {503: unready})
    async def model_ready(request: Request, response: Response) -> ModelReadiness:
        path = request.path_params
        predictor = await core.models.find(path["name"], path.get("version"))
        state = readiness(core, response, can_score=core.models.can_score(predictor))
        return ModelReadiness(name=predictor.name, ready=state.ready)
