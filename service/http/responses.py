"""JSON replies and errors, and what the routes share in their OpenAPI description."""

import re
from collections.abc import Callable, Collection, Coroutine, Mapping
from typing import Annotated, Any

import orjson
from fastapi import APIRouter, Depends, FastAPI
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from pydantic import BaseModel, Field
from pydantic.json_schema import SkipJsonSchema
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Match
from starlette.types import Scope

from ...models.base.arguments import MAX_SOURCE_LENGTH
from ...models.base.errors import LaplaceServeError, quoted
from ...models.predictor import TOP_K
from ...models.results import Problem
from ..base.errors import (
    InvalidRequestError,
    UnknownRouteError,
    WrongMethodError,
    internal_error,
    status_of,
)

NDJSON = "application/x-ndjson"
FILE = {"type": "string", "format": "binary"}
RESULT_LINE = {"anyOf": [{"$ref": f"#/components/schemas/{n}"} for n in ("Prediction", "Failure")]}
# A grey PNG, so that the examples of /docs work as they stand.
EXAMPLE_IMAGE = (
    "iVBORw0KGgoAAAANSUhEUgAAAAgAAAAICAAAAADhZOFXAAAA"
    "EElEQVR42mNsYIAAJgaKGAAmCACQtTEKkQAAAABJRU5ErkJggg=="
)
UPLOAD_ERRORS = (400, 404, 408, 413, 415, 422, 429, 500)
ERROR_CODE = "laplace_serve.error_code"  # in the scope of a request that got an error reply
_ERRORS = {
    400: "The JSON, the multipart form, the binary tensor or the compression is broken.",
    404: "There is no such model or version.",
    408: "The upload was too slow.",
    413: "The body, an image or the number of images is over its limit.",
    415: "The Content-Encoding is not gzip or deflate.",
    422: "A parameter or a field is wrong, or the upload cannot be read.",
    429: "The queue is full. Retry after the seconds in Retry-After.",
    500: "The server failed.",
    503: "The model is not loaded, its engine has failed, or the server is shutting down.",
    504: "The deadline passed before an image was scored.",
    507: "The server's disk is full.",
}
_KEY_SCHEMES = {
    "bearer": {"type": "http", "scheme": "bearer", "description": "An API key."},
    "header": {"type": "apiKey", "in": "header", "name": "X-API-Key", "description": "An API key."},
}
TopK = Annotated[int, Field(ge=0, description="How many classes `top` lists.")]
FalseFlagRate = Annotated[
    Annotated[float, Field(gt=0, lt=1)] | SkipJsonSchema[None],
    Field(description="The share of usual images to flag, in place of the bundle's."),
]
Source = Annotated[
    str, Field(max_length=MAX_SOURCE_LENGTH, description="The camera or client, for the metrics.")
]
Input = Annotated[
    str | None, Field(description="Your name for the upload, which the reply repeats.")
]
_Name = Annotated[str, Field(min_length=1)] | SkipJsonSchema[None]


def route_path(scope: Scope) -> str:
    """Without the prefix at which a user's app has mounted ours, as the router sees it."""
    path, prefix = scope["path"], scope.get("root_path", "")
    return path.removeprefix(prefix) if f"{path}/".startswith(f"{prefix}/") else path


def public_prefix(scope: Scope) -> str:
    """What the caller puts before our paths: what a proxy took off, and where we are mounted."""
    stripped = Headers(scope=scope).get("x-forwarded-prefix", "").rstrip("/")
    is_a_path = re.fullmatch(r"(/[\w.~%-]+)+", stripped, re.ASCII)  # and so no other host
    mount = scope.get("root_path", "")
    # Uvicorn's --root-path names the proxy's prefix too.
    is_new = is_a_path and not f"{mount}/".startswith(f"{stripped}/")
    return stripped + mount if is_new else mount


def json_response(
    content: Any, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(orjson.dumps(content), status, headers, "application/json")


def error_response(scope: Scope, error: LaplaceServeError) -> Response:
    # Its frames hold the body, in a cycle that only a late garbage collection would free.
    error.with_traceback(None)
    scope[ERROR_CODE] = error.code
    is_plain = _has_plain_errors(route_path(scope))
    problem = str(error) if is_plain else {"code": error.code, "message": str(error)}
    return json_response({"error": problem}, status_of(error), getattr(error, "headers", None))


def handle_errors(app: FastAPI) -> None:
    for kind in (LaplaceServeError, HTTPException, RequestValidationError, Exception):
        app.add_exception_handler(kind, _respond)


def _has_plain_errors(path: str) -> bool:
    """Clients of the Open Inference Protocol read an error only as plain text."""
    return f"{path}/".startswith("/v2/")


async def _respond(request: Request, error: Exception) -> Response:
    scope, path = request.scope, quoted(request.scope["path"])
    match error:
        case LaplaceServeError():
            return error_response(scope, error)
        case RequestValidationError():
            faults = (f"{fault['loc'][-1]}: {fault['msg']}." for fault in error.errors())
            return error_response(scope, InvalidRequestError(" ".join(faults)))
        case HTTPException(status_code=404):
            message = f"There is no route {path}. /docs lists the routes."
            return error_response(scope, UnknownRouteError(message))
        case HTTPException(status_code=405):
            allowed = _allowed_methods(request)
            message = f"{path} does not take {request.method}. Use {allowed}."
            response = error_response(scope, WrongMethodError(message))
            response.headers["Allow"] = allowed
            return response
    return error_response(scope, internal_error())


def _allowed_methods(request: Request) -> str:
    """Starlette names only those of the first route that has the path."""
    routes = [each for each in request.app.routes if each.matches(request.scope)[0] != Match.NONE]
    same = [route for route in routes if route.path == routes[0].path]  # not /{id} for /summary
    return ", ".join(sorted({method for route in same for method in route.methods}))


class ErrorReply(BaseModel):
    error: Problem


class PlainError(BaseModel):
    error: str


class _PlainRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        return self.endpoint


def add_upload_route(
    router: APIRouter,
    path: str,
    endpoint: Callable[[Request], Coroutine[Any, Any, Response]],
    signatures: Collection[Callable[..., None]],
    other_bodies: Mapping[str, Any],
    **description: Any,
) -> None:
    """A POST whose endpoint reads the bare request itself, within the server's limits.

    FastAPI describes the parameters and the JSON body of `signatures`, but never calls them.
    `other_bodies` has the schema of each further media type.
    """
    content = {media_type: {"schema": schema} for media_type, schema in other_bodies.items()}
    router.add_api_route(
        path,
        endpoint,
        methods=["POST"],
        route_class_override=_PlainRoute,
        dependencies=[Depends(each) for each in signatures],
        openapi_extra={"requestBody": {"required": True, "content": content}},
        **description,
    )


def documents_options(
    top_k: TopK = TOP_K,
    false_flag_rate: FalseFlagRate = None,
    source: Source = "",
    version: Annotated[_Name, Field(description="Answer with this version, or 404.")] = None,
) -> None: ...


def documents_model(
    model: Annotated[_Name, Field(description="Else the default.")] = None,
) -> None: ...


def documents_name(name: str) -> None: ...


def documents_input(input: Input = None) -> None: ...


def form_of(field: str, schema: dict[str, Any]) -> dict[str, Any]:
    form = {"properties": {field: schema}, "required": [field], "additionalProperties": False}
    return {"multipart/form-data": {"type": "object"} | form}


def error_replies(
    *statuses: int, own: Mapping[int, str] = {}, model: Any = ErrorReply
) -> dict[int | str, dict[str, Any]]:
    """`own` adds statuses, or explains them in the route's own words."""
    texts = {status: _ERRORS[status] for status in statuses} | dict(own)
    return {status: {"model": model, "description": texts[status]} for status in sorted(texts)}


def complete_openapi(app: FastAPI, open_paths: Collection[str] | None) -> None:
    """Add what FastAPI does not know. All but `open_paths` need an API key, unless it is None."""
    describe = app.openapi

    def describe_fully() -> dict[str, Any]:
        description = describe()
        for path, operations in description["paths"].items():
            # /docs opens on the first media type, and only a form lets its reader pick a file.
            content = operations.get("post", {}).get("requestBody", {}).get("content", {})
            if "multipart/form-data" in content and "application/json" in content:
                content["application/json"] = content.pop("application/json")
            if open_paths is not None and path not in open_paths:
                description["components"]["securitySchemes"] = _KEY_SCHEMES
                reply = PlainError if _has_plain_errors(path) else ErrorReply
                schema = {"$ref": f"#/components/schemas/{reply.__name__}"}
                for operation in operations.values():
                    operation["security"] = [{scheme: []} for scheme in _KEY_SCHEMES]
                    operation["responses"]["401"] = {
                        "description": "The API key is missing or wrong.",
                        "content": {"application/json": {"schema": schema}},
                    }
        return description

    app.openapi = describe_fully
