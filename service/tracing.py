"""OpenTelemetry traces, if the OTEL_* variables ask for them: a request's span and its steps'.

The SDK's BatchSpanProcessor sends them. Nothing of OpenTelemetry is imported while they are off.
"""

import logging
import os
import re
import threading
import time
from collections.abc import Iterable, Mapping
from contextvars import ContextVar
from importlib.metadata import entry_points, version
from typing import TYPE_CHECKING

from ..models.base.errors import SettingsError, require

if TYPE_CHECKING:
    from opentelemetry.sdk.trace.export import SpanExporter
    from opentelemetry.trace import Span

logger = logging.getLogger(__name__)

_FLUSH_SECONDS = 2
_REPEAT_SECONDS = 600
_PROTOCOLS = {"http/protobuf": "http", "grpc": "grpc"}
_PLUGIN_GROUPS = {
    "OTEL_PROPAGATORS": "opentelemetry_propagator",
    "OTEL_PYTHON_CONTEXT": "opentelemetry_context",
    "OTEL_PYTHON_TRACER_PROVIDER": "opentelemetry_tracer_provider",
    "OTEL_PYTHON_METER_PROVIDER": "opentelemetry_meter_provider",
    "OTEL_PYTHON_LOGGER_PROVIDER": "opentelemetry_logger_provider",
}

Attributes = Mapping[str, str | int]

current_trace: "ContextVar[Trace | None]" = ContextVar("current_trace", default=None)
_provider: "_Provider | None" = None
_dropped_plugins: list[str] = []  # for a warning, once the log is set up


def drop_missing_plugins() -> None:
    """Take plugins that are not installed out of the variables, also for child processes.

    Platforms inject such values, as in OTEL_PROPAGATORS=tracecontext,b3. FastAPI imports
    OpenTelemetry's API, which then raises, whether or not anyone wants traces.
    """
    for variable in sorted(_PLUGIN_GROUPS.keys() & os.environ.keys()):
        known = entry_points(group=_PLUGIN_GROUPS[variable]).names
        if variable == "OTEL_PROPAGATORS":
            known.add("none")
        names = [name.strip() for name in os.environ.pop(variable).split(",") if name.strip()]
        _dropped_plugins.extend(f"{name!r} in {variable}" for name in names if name not in known)
        if kept := [name for name in names if name in known]:
            os.environ[variable] = ",".join(kept)


def start_tracing(*, owns_log: bool = True) -> None:
    """Never raises: a server without traces is better than none."""
    global _provider
    while _dropped_plugins:
        logger.warning("%s is ignored: no installed package provides it.", _dropped_plugins.pop(0))
    if _provider or not (names := _exporter_names()):
        return
    try:
        _provider = _Provider(names)
    except Exception as error:  # The SDK raises many kinds for a variable that it cannot read.
        logger.warning("The OTEL_* variables ask for traces, but none are sent. %s", error)
    if owns_log:
        sdk = logging.getLogger("opentelemetry")
        sdk.handlers, sdk.propagate = [_SdkLog()], False


def stop_tracing() -> None:
    """Send the spans that wait, for `_FLUSH_SECONDS` at most."""
    global _provider
    provider, _provider = _provider, None
    if provider:
        provider.close()


def is_tracing() -> bool:
    return _provider is not None


class Trace:
    """One request's span. Until its `end`, the images that are scored add their steps to it."""

    def __init__(self, headers: Iterable[tuple[bytes, bytes]]) -> None:
        from opentelemetry import propagate, trace

        self._tracer = _provider.tracer if _provider else trace.NoOpTracer()
        # An application in which ours is mounted may have made the request's span already.
        span = trace.get_current_span()
        self._is_ours = not span.get_span_context().is_valid
        if self._is_ours:
            carrier: dict[str, list[str]] = {}
            for key, value in headers:
                carrier.setdefault(key.decode("latin-1"), []).append(value.decode("latin-1"))
            caller = propagate.extract(carrier)
            span = self._tracer.start_span("request", caller, trace.SpanKind.SERVER)
        self._span, self._parent = span, trace.set_span_in_context(span)
        self._epoch = time.time_ns() - time.monotonic_ns()
        self.id = trace.format_trace_id(span.get_span_context().trace_id)
        self.is_sampled = span.is_recording()
        current_trace.set(self)

    def describe(self, attributes: Attributes) -> None:
        self._span.set_attributes(attributes)

    def add_step(
        self, name: str, began: float, ended: float, attributes: Attributes, fault: str | None
    ) -> None:
        """A step that is over, with its times on the monotonic clock."""
        start, end = (self._epoch + round(each * 1e9) for each in (began, ended))
        span = self._tracer.start_span(name, self._parent, attributes=attributes, start_time=start)
        if fault:
            _mark_failed(span, fault)
        span.end(end)

    def end(self, name: str, fault: str | None) -> None:
        """`fault` is an error's code, if the server is to blame for it."""
        current_trace.set(None)
        if fault:
            _mark_failed(self._span, fault)
        if self._is_ours:
            self._span.update_name(name)
            self._span.end()


def _mark_failed(span: "Span", code: str) -> None:
    from opentelemetry.trace import StatusCode

    span.set_attribute("error.type", code)
    span.set_status(StatusCode.ERROR)


class _Provider:
    """Never made the global one, on which FastAPI would add spans of its own."""

    def __init__(self, exporters: list[str]) -> None:
        require("opentelemetry.sdk", extra="otel", purpose="Sending traces")
        from opentelemetry.sdk.resources import OTELResourceDetector, Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        ours = {"service.name": "laplace-serve", "service.version": version("laplace-serve")}
        resource = Resource.create(ours).merge(OTELResourceDetector().detect())
        provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        for name in exporters:
            provider.add_span_processor(BatchSpanProcessor(_exporter(name)))
        self.tracer = provider.get_tracer("laplace_serve")
        self._must_close = threading.Event()

        def shut_down() -> None:
            self._must_close.wait()
            provider.shutdown()

        # It can be left behind, where the SDK would wait 30 s for a dead collector. It starts now,
        # since Python 3.12 starts no thread at exit.
        self._closer = threading.Thread(target=shut_down, name="traces", daemon=True)
        self._closer.start()

    def close(self) -> None:
        self._must_close.set()
        self._closer.join(_FLUSH_SECONDS)
        if self._closer.is_alive():
            logger.warning(
                "The last traces did not reach the collector within %d s, and are dropped. "
                "Check the collector and the OTEL_EXPORTER_* variables.",
                _FLUSH_SECONDS,
            )


class _SdkLog(logging.Handler):
    """The SDK logs each retry, each dropped span and each bad header that a caller sends."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._quiet_until: dict[tuple[str, int], float] = {}

    def emit(self, record: logging.LogRecord) -> None:
        place, now = (record.name, record.lineno), time.monotonic()
        is_ours = record.name.startswith(("opentelemetry.sdk", "opentelemetry.exporter"))
        if is_ours and now >= self._quiet_until.get(place, 0):
            self._quiet_until[place] = now + _REPEAT_SECONDS
            cause = f" {record.exc_info[1]}" if record.exc_info else ""
            # An address may hold a password.
            message = re.sub(r"//[^/\s]*@", "//", record.getMessage() + cause)
            logger.warning("OpenTelemetry (requests are not affected): %s", message)


def _exporter_names() -> list[str]:
    """With no variable there is none, where the standard would try localhost."""
    if os.getenv("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return []
    listed = os.getenv("OTEL_TRACES_EXPORTER") or ("otlp" if _otlp_setting("ENDPOINT") else "")
    return [name for name in listed.lower().replace(",", " ").split() if name != "none"]


def _exporter(name: str) -> "SpanExporter":
    if name == "otlp":
        protocol = _otlp_setting("PROTOCOL") or "http/protobuf"
        if protocol not in _PROTOCOLS:
            raise SettingsError(f"The OTLP protocol is {protocol!r}. Use http/protobuf or grpc.")
        module = f"opentelemetry.exporter.otlp.proto.{_PROTOCOLS[protocol]}.trace_exporter"
        return require(module, extra="otel", purpose="OTLP").OTLPSpanExporter()
    for plugin in entry_points(group="opentelemetry_traces_exporter", name=name):
        return plugin.load()()
    raise SettingsError(
        f"OTEL_TRACES_EXPORTER names {name!r}, which no installed package provides. Use otlp."
    )


def _otlp_setting(name: str) -> str:
    general = os.getenv(f"OTEL_EXPORTER_OTLP_{name}", "")
    return (os.getenv(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or general).strip()
