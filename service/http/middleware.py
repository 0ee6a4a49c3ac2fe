"""Every request passes `RequestMiddleware`, then a check of access.py, and then `Shortcut`."""

import asyncio
import random
import re
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from fastapi.routing import APIRoute
from starlette.requests import Request
from starlette.routing import Match
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ...models.base.errors import LaplaceServeError
from ..base.errors import ServiceError, ShuttingDownError, UnauthorizedError, internal_error
from ..base.logs import AccessLog, request_id, trace_id
from ..base.settings import Settings
from ..tracing import Trace, is_tracing
from .access import HEALTH_PATHS, key_owner
from .responses import ERROR_CODE, error_response, route_path
from .uploads import CUT_OFF

IS_GRPC = "laplace_serve.is_grpc"  # in the scope of a call that came over gRPC
_PROBE_PATHS = HEALTH_PATHS | {"/metrics"}  # neither traced nor counted
_VALID_ID = re.compile(rb"[\w.:+/=@|-]{1,128}")

Count = Callable[[str, int, str | None], None]  # a reply's route, status and error code


@dataclass
class Drain:
    """The end of a server's life, in which clients are moved to another replica."""

    has_begun: bool = False  # Requests are still answered, but /readyz fails.
    has_ended: bool = False
    _waits: set[asyncio.Timeout] = field(default_factory=set)

    def end(self) -> None:
        """Wake the requests that wait for their client, to be turned away."""
        self.has_ended = True
        while self._waits:
            self._waits.pop().reschedule(0)

    async def receive(self, receive: Receive) -> Message:
        if not self.has_ended:
            with suppress(TimeoutError):
                async with asyncio.timeout(None) as wait:
                    self._waits.add(wait)
                    try:
                        return await receive()
                    finally:
                        self._waits.discard(wait)
        return {"type": "http.disconnect", CUT_OFF: True}


class RequestMiddleware:
    """Gives each request its id, trace, count and log line, and ends it with the drain."""

    def __init__(self, app: ASGIApp, settings: Settings, drain: Drain, count: Count) -> None:
        self._app, self._drain, self._count = app, drain, count
        self._is_tracing = is_tracing()
        is_logged = settings.access_log and settings.log_level in ("debug", "info")
        self._log = AccessLog(settings) if is_logged else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        started, identifier, status = time.perf_counter(), _identify(scope), 0
        # Never reset: the task ends with the request, and Uvicorn's line for a crash needs them.
        request_id.set(identifier.decode())
        is_probe = route_path(scope) in _PROBE_PATHS
        trace = Trace(scope["headers"]) if self._is_tracing and not is_probe else None
        trace_id.set(trace.id if trace else None)
        scope.pop("route", None)  # that of a user's app, in which ours is mounted

        async def reply(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", identifier)]
                if self._drain.has_begun:
                    message["headers"].append((b"connection", b"close"))
                if not is_probe:  # Now, so that whoever has the reply finds it in the next scrape.
                    self._count_reply(scope, status)
            await send(message)

        # Uploads only: a download may use the seconds that are left for the last replies.
        upload = partial(self._drain.receive, receive) if scope["method"] == "POST" else receive
        try:
            return await self._app(scope, upload, reply)
        except asyncio.CancelledError:  # Uvicorn's last resort, which it would answer with 500.
            if not self._drain.has_begun:
                raise
            if not status:
                await error_response(scope, ShuttingDownError())(scope, receive, reply)
        finally:
            if not (status or is_probe):
                self._count_reply(scope, 500)
            if self._log:  # The path alone, never the query, where callers put keys.
                client, owner = (scope.get("client") or [None])[0], key_owner(scope)
                ms = round((time.perf_counter() - started) * 1000, 2)
                self._log.write(scope["method"], scope["path"], status or 500, ms, client, owner)
            if trace:
                _end_trace(trace, scope, status or 500)

    def _count_reply(self, scope: Scope, status: int) -> None:
        route = _route_template(scope) or "unmatched"
        if not route.endswith(("/ready", "/ModelReady")):  # A model's own health check.
            self._count(route, status, _error_code(scope, status))


@dataclass
class Shortcut:
    """Calls the endpoints that score images directly.

    FastAPI's own layers do nothing for them, and would double the cost of refusing a request.
    """

    app: ASGIApp  # for all other requests
    routes: Sequence[APIRoute]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not (route := find_route(self.routes, scope)):
            return await self.app(scope, receive, send)
        try:
            response = await route.endpoint(Request(scope, receive))
        except LaplaceServeError as error:
            response = error_response(scope, error)
        except Exception:
            await error_response(scope, internal_error())(scope, receive, send)
            raise  # for the log
        return await response(scope, receive, send)


def find_route(routes: Sequence[APIRoute], scope: Scope) -> APIRoute | None:
    """The route of a request, which is noted in its scope with the path's parameters."""
    for route in routes if scope.get("method") == "POST" else ():
        outcome, found = route.matches(scope)
        if outcome == Match.FULL:
            scope.update(found)
            return route
    return None


def _identify(scope: Scope) -> bytes:
    """The caller's own id if it is fit for a log, and otherwise a new one."""
    headers = dict(scope["headers"])
    given = headers.get(b"x-request-id")
    if given and _VALID_ID.fullmatch(given):
        token = headers.get(b"authorization", b"").rpartition(b" ")[2]
        if given not in (token, headers.get(b"x-api-key")):
            return given
    return b"%032x" % random.getrandbits(128)  # Unique, not secret: this needs no system call.


def _route_template(scope: Scope) -> str:
    """For metrics and traces, in place of the path, where callers put names and keys."""
    return getattr(scope.get("route"), "path", "")


def _error_code(scope: Scope, status: int) -> str | None:
    # The sign-in page is the one refusal that is not an error reply.
    fallback = UnauthorizedError if status == UnauthorizedError.status else ServiceError
    return scope.get(ERROR_CODE, fallback.code) if status >= 400 else None


def _end_trace(trace: Trace, scope: Scope, status: int) -> None:
    method, route, code = scope["method"], _route_template(scope), _error_code(scope, status)
    if IS_GRPC in scope:
        name = scope["path"].removeprefix("/")
        attributes = {"rpc.system.name": "grpc", "rpc.method": name}
    else:
        name = f"{method} {route}".strip()
        attributes = {
            "http.request.method": method,
            "http.route": route,
            "http.response.status_code": status,
        }
    ours = {"laplace_serve.request_id": request_id.get(), "laplace_serve.error_code": code}
    trace.describe({key: value for key, value in (attributes | ours).items() if value})
    trace.end(name, fault=code if status >= 500 else None)
