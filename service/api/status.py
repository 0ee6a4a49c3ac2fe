"""The routes that say how the server and its models are doing. None waits for a worker."""

from datetime import datetime
from typing import Annotated, Any, Self

from fastapi import APIRouter, Depends, Query
from prometheus_client import CollectorRegistry
from prometheus_client.exposition import choose_encoder
from pydantic import BaseModel, Field
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from ...models.predictor import Predictor
from ..base.settings import Settings
from ..http.access import may_see_paths, may_see_store
from ..http.middleware import Drain
from ..http.responses import error_replies, public_prefix
from ..http.uploads import each_parameter_once
from ..monitoring import Monitor
from ..monitoring.candidates import CandidateReport
from ..monitoring.drift import DriftReport
from ..monitoring.overview import Overview
from ..monitoring.traffic import WINDOW_SECONDS, window_seconds
from ..registry.catalog import Models

_WINDOW = Query(description="Seconds, or a time such as 15m or 1h, up to 7d. By default 5m.")
_SERVER = Query(
    description="This server's address, for the commands. By default as the request names it.",
    pattern=r"^https?://[!-~]+$",
    max_length=2000,
)
_LIMIT = Query(description="The most sources of each model.", ge=1, le=1000)


class HeadDescription(BaseModel):
    head_version: str = Field(description="It stays while only other heads change.")
    created: datetime
    added_classes: list[str] = Field(description="Those it knows, of the ones the network lacks.")
    validation: dict[str, Any] = Field(description="Figures on the images that calibrated it.")


class ModelDescription(BaseModel):
    name: str
    version: str
    default: bool = Field(description="Whether /v1/predict uses this model.")
    created: datetime
    classes: list[str] = Field(description="Of all heads, in the order of `class_index`.")
    input_shape: list[int] = Field(description="Channels, height and width after preprocessing.")
    false_flag_rate: float
    max_error: float | None = Field(
        description="The promised share of errors among accepted images. Null: no decisions."
    )
    engine: str
    device: str
    validation: dict[str, Any] = Field(description="Figures on the validation images of the fit.")
    heads: dict[str, HeadDescription] = Field(description="By source, for those that have one.")
    versions: list[str] = Field(description="Those that a request may pin, the serving one first.")
    load_errors: list[str] = Field(description="Why a bundle that should serve does not.")

    @classmethod
    def of(cls, predictor: Predictor, models: Models) -> Self:
        return cls(
            name=predictor.name,
            version=predictor.version,
            default=predictor.name == models.default_name,
            classes=list(predictor.manifest.with_all_classes().classes),
            input_shape=list(predictor.preprocessing.shape),
            false_flag_rate=predictor.false_flag_rate,
            max_error=predictor.manifest.settings.max_error,
            engine=predictor.engine.name,
            device=str(predictor.engine.device),
            versions=models.versions(predictor.name),
            load_errors=models.errors(models.rollout(predictor.name)),
            **predictor.manifest.model_dump(
                mode="json", include={"created", "validation", "heads"}
            ),
        )


class UnavailableModel(BaseModel):
    name: str
    load_errors: list[str]


class ModelList(BaseModel):
    models: list[ModelDescription]
    unavailable: list[UnavailableModel] = Field(description="Models with no version loaded.")


class Liveness(BaseModel):
    live: bool


class Readiness(BaseModel):
    ready: bool


def model_routes(settings: Settings, models: Models, monitor: Monitor) -> APIRouter:
    router = APIRouter(
        tags=["models"],
        dependencies=[Depends(each_parameter_once)],
        generate_unique_id_function=lambda route: route.name,
    )
    of_a_model = error_replies(404, 422, 503)
    of_a_candidate = error_replies(
        422, own={404: "There is no such model, or it has no candidate."}
    )

    @router.get("/v1/models")
    async def list_models() -> ModelList:
        listed = ModelList(models=[], unavailable=[])
        for rollout in models.rollouts():
            if predictor := rollout.serving:
                listed.models.append(ModelDescription.of(predictor, models))
            else:
                errors = models.errors(rollout)
                listed.unavailable.append(UnavailableModel(name=rollout.name, load_errors=errors))
        return listed

    @router.get("/v1/models/{name}", responses=of_a_model)
    async def describe_model(name: str, version: str | None = None) -> ModelDescription:
        return ModelDescription.of(await models.find(name, version or None), models)

    @router.get("/v1/models/{name}/drift", responses=of_a_model)
    async def judge_drift(
        name: str, version: str | None = None, window: Annotated[str | None, _WINDOW] = None
    ) -> DriftReport:
        """Whether this replica's live traffic has changed: guard, flags, classes and accuracy."""
        seconds = window_seconds(window) if window else WINDOW_SECONDS
        return monitor.drift.report(await models.find(name, version or None), seconds)

    @router.get("/v1/models/{name}/candidate", responses=of_a_candidate)
    async def judge_candidate(name: str) -> CandidateReport:
        """How the candidate compares with the serving version, on this replica's live images."""
        await monitor.candidates.read_stored_labels()
        return monitor.candidates.report(models.rollout(name))

    @router.get("/v1/overview", responses=error_replies(422))
    async def get_overview(
        request: Request,
        server: Annotated[str | None, _SERVER] = None,
        limit: Annotated[int, _LIMIT] = 50,
    ) -> Overview:
        """How each source of each model is doing on this replica, and what to do next."""
        own = f"{request.url.scheme}://{request.url.netloc}{public_prefix(request.scope)}"
        tells_folders = may_see_paths(request.scope, settings)
        overview = await monitor.overview.build(server or own, limit, tells_folders=tells_folders)
        if not may_see_store(request.scope, settings):  # An id is all it takes to change a label.
            for row in (row for model in overview.models for row in model.sources):
                row.recent_ids = []
        return overview

    return router


def health_routes(models: Models, drain: Drain, registry: CollectorRegistry) -> APIRouter:
    router = APIRouter(tags=["health"])
    not_live = error_replies(own={503: "Only a restart can mend the engine."}, model=Liveness)
    not_ready = error_replies(own={503: "Shutting down, or unable to score."}, model=Readiness)

    def readiness(response: Response, can_score: bool) -> Readiness:
        is_ready = can_score and not drain.has_begun
        response.status_code = 200 if is_ready else 503
        return Readiness(ready=is_ready)

    @router.head("/healthz", include_in_schema=False)
    @router.get("/v2/health/live", operation_id="v2_server_live", responses=not_live)
    @router.get("/healthz", operation_id="health", responses=not_live)
    async def health(response: Response) -> Liveness:
        """Whether the process should be left running."""
        is_live = not models.is_beyond_repair()
        response.status_code = 200 if is_live else 503
        return Liveness(live=is_live)

    @router.head("/readyz", include_in_schema=False)
    @router.get("/readyz", operation_id="readiness", responses=not_ready)
    async def ready(response: Response) -> Readiness:
        """Whether to send traffic here. One working model is enough, even with a full queue."""
        return readiness(response, models.any_can_score())

    @router.get("/v2/health/ready", operation_id="v2_server_ready", responses=not_ready)
    async def all_ready(response: Response) -> Readiness:
        """Whether all models are ready, as the Open Inference Protocol has it."""
        return readiness(response, models.all_can_score())

    @router.get("/metrics", operation_id="metrics", response_class=PlainTextResponse)
    async def metrics(request: Request) -> Response:
        """Prometheus metrics."""
        encode, content_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(registry), headers={"Content-Type": content_type})

    return router
