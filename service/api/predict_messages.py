"""The JSON of the predict routes, for OpenAPI. `http/uploads.py` reads it, with kinder errors."""

from typing import Annotated, Any

from fastapi import Body
from pydantic import BaseModel, Field

from ...models.predictor import TOP_K
from ...models.results import Failure, Prediction
from ..http.openapi import EXAMPLE_IMAGE, FalseFlagRate, Input, Source, TopK

_Base64 = Annotated[str, Field(description="The image file in base64, or as a data: URL.")]


class _Options(BaseModel, extra="forbid"):
    top_k: TopK | None = TOP_K
    false_flag_rate: FalseFlagRate = None
    source: Source | None = None


class NamedImage(BaseModel, extra="forbid"):
    image: _Base64
    input: Input = None
    id: str | int | None = Field(None, description="Another name for `input`.")


class ImageRequest(_Options, NamedImage):
    pass


class BatchRequest(_Options):
    images: list[_Base64 | NamedImage | Any] = Field(
        min_length=1, description="An entry of any other form gets an error in place of its result."
    )


class BatchReply(BaseModel):
    results: list[Prediction | Failure] = Field(description="In the order of the request.")


def documents_image(
    body: Annotated[ImageRequest, Body(examples=[{"image": EXAMPLE_IMAGE}])],
) -> None: ...


def documents_batch(
    body: Annotated[BatchRequest, Body(examples=[{"images": [EXAMPLE_IMAGE]}])],
) -> None: ...
