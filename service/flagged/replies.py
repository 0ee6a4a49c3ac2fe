"""What the routes under /v1/flagged answer, and how OpenAPI describes them."""

from collections.abc import Iterable
from datetime import datetime
from typing import Any

from pydantic import BaseModel, Field

from ...models.results import Prediction
from ..openapi import ErrorReply
from .records import MEDIA_TYPES, Selection


class Page(Selection):
    limit: int = Field(100, ge=1, le=1000)
    offset: int = Field(0, ge=0)


class FlaggedImage(BaseModel):
    id: str = Field(description="The prediction's.")
    time: datetime
    source: str | None
    true_label: str | None = Field(description="From feedback, and null without it.")
    true_class_index: int | None
    result: Prediction = Field(description="As the caller got it.")


class FlaggedList(BaseModel):
    total: int = Field(description="How many images match, on all pages.")
    images: list[FlaggedImage] = Field(description="The newest first.")


class FlaggedDeletion(BaseModel):
    deleted: int


_ALWAYS = {
    404: "The server keeps no flagged images.",
    422: "A parameter is wrong.",
    500: "The server failed.",
    503: "The store's folder cannot be read or changed.",
}
_NO_IMAGE = {404: "There is no such image, or the server keeps none."}
_MIXED = {409: "The images come from several models, or their labels from several versions."}


def _describe(
    name: str, summary: str, errors: dict[int, str], media_types: Iterable[str] = ()
) -> dict[str, Any]:
    """Arguments for `add_api_route`."""
    responses: dict[int, Any] = {
        status: {"model": ErrorReply, "description": text}
        for status, text in sorted((_ALWAYS | errors).items())
    }
    file = {"schema": {"type": "string", "format": "binary"}}
    if content := dict.fromkeys(media_types, file):
        responses[200] = {"description": "The file.", "content": content}
    return {"operation_id": name, "summary": summary, "tags": ["feedback"], "responses": responses}


LIST = _describe("list_flagged", "List the flagged images", {})
DELETE_ALL = _describe("delete_all_flagged", "Delete all flagged images that match", {})
EXPORT = _describe(
    "export_flagged", "Download flagged images as DATA", _NO_IMAGE | _MIXED, ["application/zip"]
)
GET = _describe("get_flagged", "A flagged image's result and true label", _NO_IMAGE)
IMAGE = _describe("get_flagged_image", "The uploaded file", _NO_IMAGE, MEDIA_TYPES.values())
DELETE = _describe("delete_flagged", "Delete one flagged image", _NO_IMAGE)
