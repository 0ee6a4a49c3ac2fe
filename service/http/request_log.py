"""Each request's id, and its line in the log."""

import asyncio
import random
import re
import sys
import time
from contextlib import suppress
from typing import Any
from urllib.parse import quote

import orjson
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..base.logs import request_id, timestamp, trace_id, wants_json
from ..base.settings import Settings
from .access import key_owner

_PATH_CHARACTERS = 200
_SANE = re.compile(rb"[\w.:+/=@|-]{1,128}")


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
    if given and _SANE.fullmatch(given):
        token = headers.get(b"authorization", b"").rpartition(b" ")[2]
        if given not in (token, headers.get(b"x-api-key")):
            return given
    return b"%032x" % random.getrandbits(128)  # Unique, not secret: this needs no system call.
