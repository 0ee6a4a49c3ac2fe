"""Turns traces on for this process if the OTEL_* variables ask for them. Knows no transport.

OTEL_* variables that name a plugin which is not installed.

Platforms inject such values, as in OTEL_PROPAGATORS=tracecontext,b3. FastAPI imports
OpenTelemetry's API, which then raises, whether or not anyone wants traces.
"""

import logging
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

from ...models.base.errors import require
from ..base.logs import trace_id

if TYPE_CHECKING:
    from .spans import Trace, Tracer

_GROUPS = {
    "OTEL_PROPAGATORS": "opentelemetry_propagator",
    "OTEL_PYTHON_CONTEXT": "opentelemetry_context",
    "OTEL_PYTHON_TRACER_PROVIDER": "opentelemetry_tracer_provider",
    "OTEL_PYTHON_METER_PROVIDER": "opentelemetry_meter_provider",
    "OTEL_PYTHON_LOGGER_PROVIDER": "opentelemetry_logger_provider",
}

dropped: list[str] = []  # for a warning, once the log is set up


def drop_missing_plugins() -> None:
    """Takes them out of the environment, for this process and its children."""
    for variable in sorted(_GROUPS.keys() & os.environ.keys()):
        from importlib.metadata import entry_points

        known = entry_points(group=_GROUPS[variable]).names
        if variable == "OTEL_PROPAGATORS":
            known.add("none")
        names = [name.strip() for name in os.environ.pop(variable).split(",") if name.strip()]
        dropped.extend(f"{name!r} in {variable}" for name in names if name not in known)
        if kept := [name for name in names if name in known]:
            os.environ[variable] = ",".join(kept)


logger = logging.getLogger(__name__)

current_trace: "ContextVar[Trace | None]" = ContextVar("current_trace", default=None)
_tracer: "Tracer | None" = None
_is_failing = False


def start_tracing(
    *, owns_log: bool = True, tell_parent: Callable[[str | None], None] | None = None
) -> None:
    """Never raises: a server without traces is better than none.

    A front end gives `tell_parent` and logs nothing itself, so that each fault is logged once.
    """
    global _tracer
    while dropped:
        logger.warning("%s is ignored: no installed package provides it.", dropped.pop(0))
    if _tracer or not (names := _exporter_names()):
        return
    try:
        require("opentelemetry.sdk", extra="otel", purpose="Sending traces")
        from .spans import Pipeline, Tracer

        _tracer = Tracer(Pipeline(names, tell_parent or note_export, owns_log=owns_log))
    except Exception as error:  # The SDK raises many kinds for a variable that it cannot read.
        if not tell_parent:
            logger.warning("The OTEL_* variables ask for traces, but none are sent. %s", error)


def stop_tracing() -> None:
    """Sends the spans that wait. Blocks for `export.FLUSH_SECONDS` at most."""
    global _tracer
    tracer, _tracer = _tracer, None
    if tracer:
        tracer.pipeline.close()


def is_tracing() -> bool:
    return _tracer is not None


@contextmanager
def traced_request(name: str, headers: Iterable[tuple[str, str]]) -> Iterator["Trace | None"]:
    """One request, with its HTTP headers or gRPC metadata. Gives None while traces are off.

    Images that are scored inside the block add their spans, and log lines get the trace's id.
    """
    if _tracer is None:
        yield None
        return
    trace = _tracer.begin(name, headers)
    trace_id.set(trace.id)  # Never reset, as with the request's id.
    current_trace.set(trace)
    try:
        yield trace
    finally:
        trace.end()
        current_trace.set(None)


def note_export(fault: str | None) -> None:
    """Logs when sending spans begins to fail, and when it works again."""
    global _is_failing
    was_failing, _is_failing = _is_failing, fault is not None
    if fault and not was_failing:
        logger.warning("%s", fault)
    elif was_failing and not fault:
        logger.info("Traces reach the collector again.")


def _exporter_names() -> list[str]:
    """With no variable there is none, where the standard would try localhost."""
    if os.getenv("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return []
    has_endpoint = any(os.getenv(f"OTEL_EXPORTER_OTLP_{each}ENDPOINT") for each in ("", "TRACES_"))
    listed = os.getenv("OTEL_TRACES_EXPORTER") or ("otlp" if has_endpoint else "")
    return [name for name in listed.lower().replace(",", " ").split() if name != "none"]
