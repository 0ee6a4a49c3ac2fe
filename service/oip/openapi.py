"""What OpenAPI says about the routes under /v2."""

from typing import Any

from ..openapi import error_replies
from .messages import HEADER_LENGTH, InferenceReply, InferenceRequest, PlainError

TAGS: list[Any] = ["open inference protocol"]

_BINARY = {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}
_LENGTH = {
    "description": "The length of the JSON, if binary tensors follow it.",
    "schema": {"type": "integer", "minimum": 1},
}
_OWN_ERRORS = {
    400: "The JSON, the binary tensor or the compression is broken.",
    422: "A field or tensor is wrong, or an image cannot be read.",
    503: "The model is not loaded, its engine has failed, or the server is shutting down.",
}


def plain_errors(*statuses: int) -> dict[int | str, dict[str, Any]]:
    shared = error_replies(*statuses)
    return {
        status: {
            "model": PlainError,
            "description": _OWN_ERRORS.get(status, shared[status]["description"]),
        }
        for status in statuses
    }


def path_parameters(*, versioned: bool) -> list[dict[str, Any]]:
    return [
        {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
        for name in (["name", "version"] if versioned else ["name"])
    ]


def describe_inference(*, versioned: bool) -> dict[str, Any]:
    """Arguments for `add_api_route`."""
    length = {"name": HEADER_LENGTH, "in": "header"} | _LENGTH
    schema = InferenceRequest.model_json_schema()
    bodies = {"application/json": {"schema": _inlined(schema, schema.pop("$defs"))}} | _BINARY
    success = {
        "description": "One element an image in each output.",
        "headers": {HEADER_LENGTH: _LENGTH},
        "content": _BINARY,
    }
    return {
        "operation_id": "v2_infer" + "_with_version" * versioned,
        "summary": "Score a tensor of images" + " with a pinned version" * versioned,
        "tags": TAGS,
        "response_model": InferenceReply,
        "responses": {200: success}
        | plain_errors(400, 404, 408, 413, 415, 422, 429, 500, 503, 504),
        "openapi_extra": {
            "parameters": [*path_parameters(versioned=versioned), length],
            "requestBody": {"required": True, "content": bodies},
        },
    }


def _inlined(schema: Any, definitions: dict[str, Any]) -> Any:
    """FastAPI collects only the definitions of bodies that it reads itself."""
    if isinstance(schema, list):
        return [_inlined(each, definitions) for each in schema]
    if not isinstance(schema, dict):
        return schema
    if "$ref" in schema:
        return _inlined(definitions[schema["$ref"].rpartition("/")[2]], definitions)
    return {key: _inlined(value, definitions) for key, value in schema.items()}
