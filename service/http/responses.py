"""JSON replies, and the shapes that errors take."""

import re
from collections.abc import Mapping
from typing import Any

import orjson
from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Match
from starlette.types import Receive, Scope, Send

from ...models.base.errors import LaplaceServeError, quoted
from ..base.errors import (
    InvalidRequestError,
    ServiceError,
    UnknownRouteError,
    WrongMethodError,
    internal_error,
    status_of,
)

_CODE = "laplace_serve.error_code"


def route_path(scope: Scope) -> str:
    """Without the prefix at which a user's app has mounted ours."""
    return scope["path"].removeprefix(scope.get("root_path", ""))


def public_prefix(scope: Scope) -> str:
    """What the caller puts before our paths: what a proxy took off, and where we are mounted."""
    stripped = Headers(scope=scope).get("x-forwarded-prefix", "").rstrip("/")
    is_a_path = re.fullmatch(r"(/[\w.~%-]+)+", stripped, re.ASCII)  # and so no other host
    mount = scope.get("root_path", "")
    # Uvicorn's --root-path names the proxy's prefix too.
    is_new = is_a_path and not f"{mount}/".startswith(f"{stripped}/")
    return stripped + mount if is_new else mount


def has_plain_errors(path: str) -> bool:
    """Clients of the Open Inference Protocol read an error only as plain text."""
    return f"{path}/".startswith("/v2/")


def json_response(
    content: Any, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(orjson.dumps(content), status, headers, "application/json")


def error_response(scope: Scope, error: LaplaceServeError) -> Response:
    headers = error.headers if isinstance(error, ServiceError) else None
    return _error(scope, status_of(error), error.code, str(error), headers)


def error_code(scope: Scope) -> str | None:
    """Of the error reply that this request was sent, if any."""
    return scope.get(_CODE)


def handle_errors(app: FastAPI) -> None:
    for kind in (LaplaceServeError, HTTPException, RequestValidationError, Exception):
        app.add_exception_handler(kind, _respond)


async def _respond(request: Request, error: Exception) -> Response:
    scope = request.scope
    if isinstance(error, LaplaceServeError):
        # Its frames hold the body, in a cycle that only a late garbage collection would free.
        return error_response(scope, error.with_traceback(None))
    if isinstance(error, RequestValidationError):
        faults = (f"{fault['loc'][-1]}: {fault['msg']}." for fault in error.errors())
        return error_response(scope, InvalidRequestError(" ".join(faults)))
    if not isinstance(error, HTTPException):
        return error_response(scope, internal_error())
    path = quoted(scope["path"])
    if error.status_code == 404:
        return error_response(
            scope, UnknownRouteError(f"There is no route {path}. /docs lists the routes.")
        )
    if error.status_code == 405:
        allowed = _allowed_methods(request)
        message = f"{path} does not take {request.method}. Use {allowed}."
        return _error(scope, 405, WrongMethodError.code, message, {"Allow": allowed})
    return _error(scope, error.status_code, "http_error", error.detail, error.headers)


def _allowed_methods(request: Request) -> str:
    """Starlette names only those of the first route that has the path."""
    routes = [each for each in request.app.routes if each.matches(request.scope)[0] != Match.NONE]
    same = [route for route in routes if route.path == routes[0].path]  # not /{id} for /summary
    return ", ".join(sorted({method for route in same for method in route.methods}))


def _error(
    scope: Scope, status: int, code: str, message: str, headers: Mapping[str, str] | None = None
) -> Response:
    is_plain = has_plain_errors(route_path(scope))
    problem = message if is_plain else {"code": code, "message": message}
    response = _ErrorResponse(orjson.dumps({"error": problem}), status, headers, "application/json")
    response.code = code
    return response


class _ErrorResponse(Response):
    code: str

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope[_CODE] = self.code
        await super().__call__(scope, receive, send)
