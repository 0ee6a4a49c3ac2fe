"""The routes that say which models are served."""

from datetime import datetime
from typing import Any, Self

from fastapi import APIRouter
from pydantic import BaseModel, Field

from ...models.predictor import Predictor
from ..http.openapi import error_replies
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
