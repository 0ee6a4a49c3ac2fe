"""The types and texts of the OpenAPI description, for routes that read their own requests."""

from collections.abc import Collection
from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel, Field

from ..models.predictor import TOP_K
from ..models.results import Failure, Prediction, Problem
from .sources import MAX_SOURCE_LENGTH

NDJSON = "application/x-ndjson"


class ErrorReply(BaseModel):
    error: Problem


class BatchReply(BaseModel):
    results: list[Prediction | Failure] = Field(description="In the order of the request.")


_ERRORS = {
    400: "The JSON, the multipart form or the compression is broken.",
    404: "There is no such model or version.",
    408: "The upload was too slow.",
    413: "The body, an image or the number of images is over its limit.",
    415: "The Content-Encoding is not gzip or deflate.",
    422: "The image cannot be read, or a field is wrong.",
    429: "The queue is full. Retry after the seconds in Retry-After.",
    500: "The server failed.",
    503: "The model is not loaded, its engine has failed, or the server is shutting down.",
    504: "The deadline passed before an image was scored.",
}

_KEY_SCHEMES = {
    "bearer": {"type": "http", "scheme": "bearer", "description": "An API key."},
    "header": {"type": "apiKey", "in": "header", "name": "X-API-Key", "description": "The same."},
}

_OPTIONS = {
    "top_k": {
        "type": "integer",
        "minimum": 0,
        "default": TOP_K,
        "description": "How many classes `top` lists.",
    },
    "false_flag_rate": {
        "type": "number",
        "exclusiveMinimum": 0,
        "exclusiveMaximum": 1,
        "description": "The share of in-distribution images to flag, in place of the bundle's own.",
    },
    "source": {
        "type": "string",
        "maxLength": MAX_SOURCE_LENGTH,
        "description": "The camera or client that the images come from, for the metrics.",
    },
}
_NAME = {"type": "string", "minLength": 1}
_MODEL = _NAME | {"description": "The default model if left out."}
_VERSION = _NAME | {"description": "Answer with this version of the model, or 404."}
_INPUT = {"type": "string", "description": "Your name for the image. The result repeats it."}
_FILE = {"type": "string", "format": "binary"}
_BASE64 = {"type": "string", "description": "The image file in base64, or as a data: URL."}
_IMAGE_FIELDS = {
    "image": _BASE64,
    "input": _INPUT,
    "id": {"type": ["string", "integer"], "description": "Another name for `input`."},
}


def error_replies(*statuses: int) -> dict[int | str, dict[str, Any]]:
    return {status: {"model": ErrorReply, "description": _ERRORS[status]} for status in statuses}


def describe_prediction(*, batch: bool, named: bool) -> dict[str, Any]:
    """Arguments for `add_api_route`."""
    query = _OPTIONS | {"version": _VERSION} | ({} if batch else {"input": _INPUT})
    query |= {} if named else {"model": _MODEL}
    parameters: list[dict[str, Any]] = [
        {"name": name, "in": "query", "description": schema["description"], "schema": schema}
        for name, schema in query.items()
    ]
    if named:
        name = {"name": "name", "in": "path", "required": True, "schema": {"type": "string"}}
        parameters.insert(0, name)

    responses = error_replies(*_ERRORS)
    if batch:
        line = [{"$ref": f"#/components/schemas/{name}"} for name in ("Prediction", "Failure")]
        responses[200] = {
            "description": f"A result for each image. With `Accept: {NDJSON}`, one a line.",
            "content": {NDJSON: {"schema": {"anyOf": line}}},
        }
    bodies = {media: {"schema": schema} for media, schema in _bodies(batch).items()}
    return {
        "operation_id": "predict" + "_batch" * batch + "_with_model" * named,
        "summary": ("Score several images" if batch else "Score one image")
        + " with a named model" * named,
        "tags": ["predictions"],
        "response_model": BatchReply if batch else Prediction,
        "responses": responses,
        "openapi_extra": {
            "parameters": parameters,
            "requestBody": {"required": True, "content": bodies},
        },
    }


def describe_keys(app: FastAPI, open_paths: Collection[str]) -> None:
    """Mark the routes that need an API key. FastAPI knows nothing of what middleware checks."""
    describe = app.openapi

    def describe_with_keys() -> dict[str, Any]:
        description = describe()
        description["components"]["securitySchemes"] = _KEY_SCHEMES
        for path in description["paths"].keys() - open_paths:
            for operation in description["paths"][path].values():
                operation["security"] = [{scheme: []} for scheme in _KEY_SCHEMES]
                operation["responses"]["401"] = _unauthorized(path)
        return description

    app.openapi = describe_with_keys


def _unauthorized(path: str) -> dict[str, Any]:
    if f"{path}/".startswith("/v2/"):
        schema = _object({"error": {"type": "string"}})
    else:
        schema = {"$ref": "#/components/schemas/ErrorReply"}
    return {
        "description": "The API key is missing or wrong.",
        "content": {"application/json": {"schema": schema}},
    }


def _bodies(batch: bool) -> dict[str, Any]:
    if batch:
        entry = {"anyOf": [_BASE64, _object(_IMAGE_FIELDS)]}
        return {
            "multipart/form-data": _object({"files": _array(_FILE)}),
            "application/json": _object({"images": _array(entry)} | _OPTIONS),
        }
    return {
        "multipart/form-data": _object({"file": _FILE}),
        "application/octet-stream": _FILE,
        "application/json": _object(_IMAGE_FIELDS | _OPTIONS),
    }


def _object(properties: dict[str, Any]) -> dict[str, Any]:
    """The first property is required."""
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties)[:1],
        "additionalProperties": False,
    }


def _array(items: dict[str, Any]) -> dict[str, Any]:
    return {"type": "array", "items": items, "minItems": 1}
