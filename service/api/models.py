"""The routes that say which models are served.

The drift verdict, for users with no Prometheus.

The verdict on a model's candidate.

All that the page /overview shows.
"""

from datetime import datetime
from typing import Annotated, Any, Self

from fastapi import APIRouter, Query
from pydantic import BaseModel, Field
from starlette.requests import Request

from ...models.predictor import Predictor
from ..base.settings import Settings
from ..http.access import is_insider
from ..http.responses import error_replies, public_prefix
from ..monitoring.candidates import CandidateMonitor, CandidateReport
from ..monitoring.drift import DriftMonitor, DriftReport
from ..monitoring.drift_window import WINDOW_SECONDS, window_seconds
from ..monitoring.overview import Overseer, Overview
from ..registry.catalog import Models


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


def routes(models: Models) -> APIRouter:
    router = APIRouter(tags=["models"])

    @router.get("/v1/models", operation_id="list_models")
    async def list_models() -> ModelList:
        listed = ModelList(models=[], unavailable=[])
        for rollout in models.rollouts():
            if predictor := rollout.serving:
                listed.models.append(ModelDescription.of(predictor, models))
            else:
                errors = models.errors(rollout)
                listed.unavailable.append(UnavailableModel(name=rollout.name, load_errors=errors))
        return listed

    @router.get(
        "/v1/models/{name}", operation_id="describe_model", responses=error_replies(404, 422, 503)
    )
    async def describe_model(name: str, version: str | None = None) -> ModelDescription:
        return ModelDescription.of(await models.find(name, version or None), models)

    return router


_WINDOW = Query(description="Seconds, or a time such as 15m or 1h, up to 7d. By default 5m.")


def drift_routes(models: Models, drift: DriftMonitor) -> APIRouter:
    router = APIRouter(tags=["models"], responses=error_replies(404, 422, 503))

    @router.get("/v1/models/{name}/drift", operation_id="judge_drift")
    async def judge_drift(
        name: str, version: str | None = None, window: Annotated[str | None, _WINDOW] = None
    ) -> DriftReport:
        """Whether this replica's live traffic has changed: guard, flags, classes and accuracy."""
        seconds = window_seconds(window) if window else WINDOW_SECONDS
        return drift.report(await models.find(name, version or None), seconds)

    return router


def candidate_routes(models: Models, candidates: CandidateMonitor) -> APIRouter:
    errors = error_replies(422, own={404: "There is no such model, or it has no candidate."})
    router = APIRouter(tags=["models"], responses=errors)

    @router.get("/v1/models/{name}/candidate", operation_id="judge_candidate")
    async def judge_candidate(name: str) -> CandidateReport:
        """How the candidate compares with the serving version, on this replica's live images."""
        await candidates.read_stored_labels()
        return candidates.report(models.rollout(name))

    return router


_SERVER = Query(
    description="This server's address, for the commands. By default as the request names it.",
    pattern=r"^https?://[!-~]+$",
    max_length=2000,
)
_LIMIT = Query(description="The most sources of each model.", ge=1, le=1000)


def overview_routes(settings: Settings, overseer: Overseer) -> APIRouter:
    router = APIRouter(tags=["models"], responses=error_replies(422))

    @router.get("/v1/overview", operation_id="get_overview")
    async def get_overview(
        request: Request,
        server: Annotated[str | None, _SERVER] = None,
        limit: Annotated[int, _LIMIT] = 50,
    ) -> Overview:
        """How each source of each model is doing on this replica, and what to do next."""
        own = f"{request.url.scheme}://{request.url.netloc}{public_prefix(request.scope)}"
        tells_folders = is_insider(request.scope, settings)
        return await overseer.overview(server or own, limit, tells_folders=tells_folders)

    return router
