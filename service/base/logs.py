"""The server's log on standard error, as JSON lines or as text."""

import asyncio
import json
import logging
import sys
import time
from contextlib import suppress
from contextvars import ContextVar
from functools import lru_cache
from typing import Any
from urllib.parse import quote

import orjson

from .settings import Settings

# A worker thread cannot see this. It is handed the value, and logs with extra={"request_id": ...}.
request_id: ContextVar[str | None] = ContextVar("request_id", default=None)
trace_id: ContextVar[str | None] = ContextVar("trace_id", default=None)
_PATH_CHARACTERS = 200


def set_up_logging(settings: Settings) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(wants_json(settings)))
    # Other packages stay at warnings: their debug lines may hold parts of a request.
    logging.basicConfig(handlers=[handler], force=True)
    logging.captureWarnings(True)
    # A server's lines need their time, which the other commands' plain handler leaves out.
    own = logging.getLogger("laplace_serve")
    own.handlers, own.propagate = [], True
    own.setLevel(settings.log_level.upper())


def wants_json(settings: Settings) -> bool:
    if settings.log_format == "auto":
        return not sys.stderr.isatty()
    return settings.log_format == "json"


class _Formatter(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        line = _line(record.created, record.levelname.lower(), record.getMessage().strip())
        if identifier := getattr(record, "request_id", None):
            line["request_id"] = identifier
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        # Not orjson, which refuses a file name that is not valid UTF-8.
        return json.dumps(line, separators=(",", ":")) if self._as_json else _as_text(line)


class AccessLog:
    """A line for each request, written directly to spare it the cost of the logging module."""

    def __init__(self, settings: Settings) -> None:
        self._keys, self._as_json = settings.accepted_keys, wants_json(settings)
        self._unwritten: list[str] = []

    def write(
        self, method: str, path: str, status: int, ms: float, client: str | None, owner: str | None
    ) -> None:
        """`owner` names the request's API key."""
        if status >= 300:  # Only a path that names nothing can hold a key.
            for key in self._keys:
                path = path.replace(key, "KEY")
        path, line = path[:_PATH_CHARACTERS], _line(time.time(), "info", "request")
        line.update(method=method, path=path, status=status, duration_ms=ms, client=client)
        if owner:
            line["key_id"] = owner[:8]
        if self._as_json:
            text = orjson.dumps(line).decode()
        else:
            message = f"{method} {quote(path)} {status} {ms:.1f} ms {quote(str(client), ':')}"
            text = _as_text(line | {"message": message})
        if not self._unwritten:  # The requests of a batch end together, and share one write.
            asyncio.get_running_loop().call_soon(self._flush)
        self._unwritten.append(text + "\n")
        if status >= 500:  # Ahead of the traceback that may follow.
            self._flush()

    def _flush(self) -> None:
        lines, self._unwritten = self._unwritten, []
        with suppress(OSError):  # A full disk or a closed pipe is no reason to stop serving.
            sys.stderr.write("".join(lines))


def _line(seconds: float, level: str, message: str) -> dict[str, Any]:
    whole, milliseconds = divmod(int(seconds * 1000), 1000)
    line = {"time": f"{_utc(whole)}.{milliseconds:03}Z", "level": level, "message": message}
    for each in (request_id, trace_id):
        if value := each.get():
            line[each.name] = value
    return line


@lru_cache(1)  # A busy server logs a thousand lines a second.
def _utc(second: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(second))


def _as_text(line: dict[str, Any]) -> str:
    ends = {
        "key_id": " key {}",
        "trace_id": " trace {}",
        "request_id": " [{}]",
        "exception": "\n{}",
    }
    end = "".join(form.format(line[name]) for name, form in ends.items() if name in line)
    return f"{line['time']} {line['level'].upper()} {line['message']}{end}"
