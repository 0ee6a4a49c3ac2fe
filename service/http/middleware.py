"""The layers that every request passes: its trace, its log line, its count and the drain."""

import asyncio
import random
import re
import sys
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from urllib.parse import quote

import orjson
from fastapi.routing import APIRoute
from starlette.requests import Request
from starlette.routing import Match
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ...models.base.errors import LaplaceServeError
from ..base.errors import ServiceError, ShuttingDownError, UnauthorizedError, internal_error
from ..base.logs import request_id, timestamp, trace_id, wants_json
from ..base.settings import Settings
from ..tracing import Trace, traced_request
from .access import HEALTH_PATHS, key_owner
from .responses import error_code, error_response, route_path
from .uploads import CUT_OFF

IS_GRPC = "laplace_serve.is_grpc"  # in the scope of a call that came over gRPC
_PROBE_PATHS = HEALTH_PATHS | {"/metrics"}
_PATH_CHARACTERS = 200
_VALID_ID = re.compile(rb"[\w.:+/=@|-]{1,128}")


@dataclass
class TraceRequests:
    """Makes each request's span. It is in the stack only while traces are on."""

    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or route_path(scope) in _PROBE_PATHS:
            trace_id.set(None)  # A task can inherit it from the connection's last request.
            return await self.app(scope, receive, send)
        status = 500

        async def note_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        headers = ((k.decode("latin-1"), v.decode("latin-1")) for k, v in scope["headers"])
        with traced_request(scope["method"], headers) as trace:
            try:
                return await self.app(scope, receive, note_status)
            finally:
                if trace and trace.is_sampled:
                    self._describe(trace, scope, status)

    def _describe(self, trace: Trace, scope: Scope, status: int) -> None:
        if IS_GRPC in scope:
            name = scope["path"].removeprefix("/")
            attributes = {"rpc.system.name": "grpc", "rpc.method": name}
        else:
            # The template, never the path or the query, where callers put keys.
            route = getattr(scope.get("route"), "path", None)
            name = route and f"{scope['method']} {route}"
            attributes = {
                "http.request.method": scope["method"],
                "http.route": route,
                "http.response.status_code": status,
            }
        code = attributes["laplace_serve.error_code"] = error_code(scope) or ""
        trace.describe(
            {key: value for key, value in attributes.items() if value},
            name=name,
            fault=(code or "internal_error") if status >= 500 else None,
        )


class RequestLog:
    """Names each request, returns the name as X-Request-ID, and logs a line when it ends.

    That line is written directly, to spare each request the cost of the logging module.
    """

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app, self._keys = app, settings.accepted_keys
        self._is_on = settings.access_log and settings.log_level in ("debug", "info")
        self._format = _json_line if wants_json(settings) else _text_line
        self._unwritten: list[str] = []

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        started, status = time.perf_counter(), 500
        identifier = _identify(scope)
        # Never reset: the task ends with the request, and Uvicorn's line for a crash needs it.
        request_id.set(identifier.decode())

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", identifier)]
            await send(message)

        try:
            return await self._app(scope, receive, send_with_id)
        finally:
            if self._is_on:
                self._write(scope, status, time.perf_counter() - started)

    def _write(self, scope: Scope, status: int, seconds: float) -> None:
        path = scope["path"]  # Never the query, where callers put keys.
        if status >= 300:  # Only a path that names nothing can hold one.
            for key in self._keys:
                path = path.replace(key, "KEY")
        line = {
            "time": timestamp(time.time()),
            "level": "info",
            "message": "request",
            "request_id": request_id.get(),
            "method": scope["method"],
            "path": path[:_PATH_CHARACTERS],
            "status": status,
            "duration_ms": round(seconds * 1000, 2),
            "client": scope["client"][0] if scope.get("client") else None,
        }
        if owner := key_owner(scope):
            line["key_id"] = owner[:8]
        if trace := trace_id.get():
            line["trace_id"] = trace
        if not self._unwritten:  # The requests of a batch end together, and share one write.
            asyncio.get_running_loop().call_soon(self._flush)
        self._unwritten.append(self._format(line))
        if status >= 500:  # Ahead of the traceback that may follow.
            self._flush()

    def _flush(self) -> None:
        lines, self._unwritten = self._unwritten, []
        with suppress(OSError):  # A full disk or a closed pipe is no reason to stop serving.
            sys.stderr.write("".join(lines))


@dataclass
class CountRequests:
    """Tells the metrics of each reply: its route, status and error code."""

    app: ASGIApp
    count: Callable[[str, int, str | None], None]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or route_path(scope) in _PROBE_PATHS:
            return await self.app(scope, receive, send)
        scope.pop("route", None)  # that of a user's app, in which ours is mounted
        is_counted = False

        # Before the reply leaves, so that whoever has it finds it in the next scrape.
        def count_and_send(message: Message) -> Awaitable[None]:
            nonlocal is_counted
            if not is_counted:
                is_counted = True
                self._count(scope, message["status"])
            return send(message)

        try:
            return await self.app(scope, receive, count_and_send)
        finally:
            if not is_counted:
                self._count(scope, ServiceError.status)

    def _count(self, scope: Scope, status: int) -> None:
        route = getattr(scope.get("route"), "path", "unmatched")  # The template, never the path.
        if route.endswith(("/ready", "/ModelReady")):  # A model's own health check.
            return
        # The sign-in page is the one refusal that is not an error reply.
        fallback = UnauthorizedError if status == UnauthorizedError.status else ServiceError
        self.count(route, status, (error_code(scope) or fallback.code) if status >= 400 else None)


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


@dataclass
class DrainMiddleware:
    app: ASGIApp
    drain: Drain

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        has_replied = False

        async def send_reply(message: Message) -> None:
            nonlocal has_replied
            if message["type"] == "http.response.start":
                has_replied = True
                if self.drain.has_begun:
                    message["headers"] = [*message["headers"], (b"connection", b"close")]
            await send(message)

        # Uploads only: a download may use the seconds that are left for the last replies.
        upload = partial(self.drain.receive, receive) if scope["method"] == "POST" else receive
        try:
            return await self.app(scope, upload, send_reply)
        except asyncio.CancelledError:  # Uvicorn's last resort, which it would answer with 500.
            if not self.drain.has_begun:
                raise
            if not has_replied:
                await error_response(scope, ShuttingDownError())(scope, receive, send_reply)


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
            # Its frames hold the body, in a cycle that only a late garbage collection would free.
            response = error_response(scope, error.with_traceback(None))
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


def _json_line(line: dict[str, Any]) -> str:
    return orjson.dumps(line, option=orjson.OPT_APPEND_NEWLINE).decode()


def _text_line(line: dict[str, Any]) -> str:
    key = f" key {line['key_id']}" if "key_id" in line else ""
    trace = f" trace {line['trace_id']}" if "trace_id" in line else ""
    return (
        f"{line['time']} INFO {line['method']} {quote(line['path'])} {line['status']} "
        f"{line['duration_ms']:.1f} ms {quote(str(line['client']), ':')}{key}{trace} "
        f"[{line['request_id']}]\n"
    )


def _identify(scope: Scope) -> bytes:
    """The caller's own id if it is fit for a log, and otherwise a new one."""
    headers = dict(scope["headers"])
    given = headers.get(b"x-request-id")
    if given and _VALID_ID.fullmatch(given):
        token = headers.get(b"authorization", b"").rpartition(b" ")[2]
        if given not in (token, headers.get(b"x-api-key")):
            return given
    return b"%032x" % random.getrandbits(128)  # Unique, not secret: this needs no system call.
