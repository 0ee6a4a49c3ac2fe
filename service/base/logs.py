"""The server's log on standard error, as JSON lines or as text."""

import json
import logging
import sys
import time
from contextvars import ContextVar
from functools import lru_cache

from .settings import Settings

# A worker thread cannot see this. It is handed the value, and logs with extra={"request_id": ...}.
request_id: ContextVar[str | None] = ContextVar("request_id", default=None)
trace_id: ContextVar[str | None] = ContextVar("trace_id", default=None)


def set_up_logging(settings: Settings) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter() if wants_json(settings) else _TextFormatter())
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


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": timestamp(record.created),
            "level": record.levelname.lower(),
            "message": record.getMessage().strip(),
        }
        if identifier := _request_of(record):
            line["request_id"] = identifier
        if trace := trace_id.get():
            line["trace_id"] = trace
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        # Not orjson, which refuses a file name that is not valid UTF-8.
        return json.dumps(line, separators=(",", ":"))


class _TextFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        line = f"{timestamp(record.created)} {record.levelname} {record.message.strip()}"
        if trace := trace_id.get():
            line += f" trace {trace}"
        return f"{line} [{identifier}]" if (identifier := _request_of(record)) else line


def _request_of(record: logging.LogRecord) -> str | None:
    return getattr(record, "request_id", None) or request_id.get()


def timestamp(seconds: float) -> str:
    return f"{_whole_second(int(seconds))}.{int(seconds % 1 * 1000):03}Z"


@lru_cache(maxsize=1)
def _whole_second(second: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(second))
