"""The server's log on standard error, as JSON lines or as text."""

import asyncio
import json
import logging
import sys
import time
from contextlib import suppress
from functools import lru_cache
from typing import Any
from urllib.parse import quote

import orjson
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .access import key_owner
from .request_ids import identify, request_id
from .settings import Settings

_PATH_CHARACTERS = 200


def set_up_logging(settings: Settings) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter() if _wants_json(settings) else _TextFormatter())
    # Other packages stay at warnings: their debug lines may hold parts of a request.
    logging.basicConfig(handlers=[handler], force=True)
    logging.captureWarnings(True)
    # A server's lines need their time, which the other commands' plain handler leaves out.
    own = logging.getLogger("laplace_serve")
    own.handlers, own.propagate = [], True
    own.setLevel(settings.log_level.upper())


def _wants_json(settings: Settings) -> bool:
    if settings.log_format == "auto":
        return not sys.stderr.isatty()
    return settings.log_format == "json"


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": _timestamp(record.created),
            "level": record.levelname.lower(),
            "message": record.getMessage().strip(),
        }
        if identifier := _request_of(record):
            line["request_id"] = identifier
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        # Not orjson, which refuses a file name that is not valid UTF-8.
        return json.dumps(line, separators=(",", ":"))


class _TextFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        line = f"{_timestamp(record.created)} {record.levelname} {record.message.strip()}"
        return f"{line} [{identifier}]" if (identifier := _request_of(record)) else line


def _request_of(record: logging.LogRecord) -> str | None:
    return getattr(record, "request_id", None) or request_id.get()


def _timestamp(seconds: float) -> str:
    return f"{_whole_second(int(seconds))}.{int(seconds % 1 * 1000):03}Z"


@lru_cache(maxsize=1)
def _whole_second(second: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(second))


class RequestLog:
    """Names each request, returns the name as X-Request-ID, and logs a line when it ends.

    That line is written directly, to spare each request the cost of the logging module.
    """

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app, self._keys = app, settings.accepted_keys
        self._is_on = settings.access_log and settings.log_level in ("debug", "info")
        self._format = _json_line if _wants_json(settings) else _text_line
        self._unwritten: list[str] = []

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        started, status = time.perf_counter(), 500
        identifier = identify(scope)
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
            "time": _timestamp(time.time()),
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
    return (
        f"{line['time']} INFO {line['method']} {quote(line['path'])} {line['status']} "
        f"{line['duration_ms']:.1f} ms {quote(str(line['client']), ':')}{key} "
        f"[{line['request_id']}]\n"
    )
