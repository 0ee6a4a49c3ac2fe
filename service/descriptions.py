"""The routes that say which models are served."""

from datetime import datetime
from typing import Any, Self

from fastapi import FastAPI
from pydantic import BaseModel, Field

from ..models.predictor import Predictor
from .core import Core
from .openapi import error_replies


class ModelDescription(BaseModel):
    name: str
    version: str
    created: datetime
    classes: list[str] = Field(description="In the order of `class_index`.")
    input_shape: list[int] = Field(description="Channels, height and width after preprocessing.")
    false_flag_rate: float
    engine: str
    device: str
    validation: dict[str, Any] = Field(description="Figures on the validation images of the fit.")

    @classmethod
    def of(cls, predictor: Predictor) -> Self:
        return cls(
            name=predictor.name,
            version=predictor.version,
            classes=list(predictor.classes),
            input_shape=list(predictor.preprocessing.shape),
            false_flag_rate=predictor.false_flag_rate,
            engine=predictor.engine.name,
            device=str(predictor.engine.device),
            **predictor.manifest.model_dump(mode="json", include={"created", "validation"}),
        )


class ModelList(BaseModel):
    models: list[ModelDescription]


def add_description_routes(app: FastAPI, core: Core) -> None:
    @app.get("/v1/models", tags=["models"], operation_id="list_models")
    async def list_models() -> ModelList:
        return ModelList(models=[ModelDescription.of(predictor) for predictor in core.models])

    @app.get(
        "/v1/models/{name}",
        tags=["models"],
        operation_id="describe_model",
        responses=error_replies(404, 422),
    )
    async def describe_model(name: str, version: str | None = None) -> ModelDescription:
        return ModelDescription.of(core.models.get(name, version or None))
