"""A request's span, and the spans of the steps that it waited for.

Sends spans to the collector from a thread of its own, and notices when that fails.
"""

import logging
import os
import re
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib.metadata import entry_points, version

from opentelemetry import propagate, trace
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult
from opentelemetry.trace import Span, SpanKind, StatusCode

from ...models.base.errors import SettingsError, require
from ..base.logs import request_id

logger = logging.getLogger(__name__)

FLUSH_SECONDS = 2
_PROTOCOLS = {"http/protobuf": "http", "grpc": "grpc"}

Report = Callable[[str | None], None]  # gets a fault, or None for spans that arrived


class Pipeline:
    """Its provider is never made the global one, on which FastAPI would add spans of its own."""

    def __init__(self, exporters: Sequence[str], report: Report, *, owns_log: bool) -> None:
        self._report, self._log = report, _SdkLog()
        self._failing: set[SpanExporter] = set()
        ours = {"service.name": "laplace-serve", "service.version": version("laplace-serve")}
        resource = Resource.create(ours).merge(OTELResourceDetector().detect())
        self.provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        for name in exporters:
            watched = _Watched(_exporter(name), self._export)
            self.provider.add_span_processor(BatchSpanProcessor(watched))
        if owns_log:
            sdk = logging.getLogger("opentelemetry")
            sdk.handlers, sdk.propagate = [self._log], False
        # It can be left behind, where the SDK would wait 30 s for a dead collector. It starts now,
        # since Python 3.12 starts no thread at exit.
        self._closer = threading.Thread(target=self._shut_down, name="traces", daemon=True)
        self._must_close = threading.Event()
        self._closer.start()

    def close(self) -> None:
        self._must_close.set()
        self._closer.join(FLUSH_SECONDS)
        if self._closer.is_alive():
            self._report(_fault(f"It took over {FLUSH_SECONDS} s at shutdown."))

    def _shut_down(self) -> None:
        self._must_close.wait()
        self.provider.shutdown()

    def _export(self, exporter: SpanExporter, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        causes = self._log.exporting.causes = []
        try:
            result = exporter.export(spans)
        except Exception as error:
            causes.append(str(error))
            result = SpanExportResult.FAILURE
        if result == SpanExportResult.SUCCESS:
            self._failing.discard(exporter)
            if not self._failing:
                self._report(None)
        else:
            self._failing.add(exporter)
            self._report(_fault(causes[0] if causes else "The exporter has logged it."))
        return result


class _Watched(SpanExporter):
    def __init__(
        self,
        exporter: SpanExporter,
        export: Callable[[SpanExporter, Sequence[ReadableSpan]], SpanExportResult],
    ) -> None:
        self._exporter, self._export = exporter, export

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        return self._export(self._exporter, spans)

    def shutdown(self) -> None:
        self._exporter.shutdown()


class _SdkLog(logging.Handler):
    """The SDK logs each retry, each dropped span and each bad header that a caller sends."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.exporting = threading.local()
        self._seen: set[tuple[str, int]] = set()

    def emit(self, record: logging.LogRecord) -> None:
        place = record.name, record.lineno
        if (causes := getattr(self.exporting, "causes", None)) is not None:
            causes.append(record.getMessage())
        elif record.name.startswith("opentelemetry.sdk") and place not in self._seen:
            self._seen.add(place)
            logger.warning("OpenTelemetry: %s", record.getMessage())


def _exporter(name: str) -> SpanExporter:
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


def _fault(cause: str) -> str:
    place = f" at {endpoint}" if (endpoint := _otlp_setting("ENDPOINT")) else ""
    message = (
        f"Traces do not reach the collector{place}, and are dropped until they do. Requests are "
        f"not affected. Check the collector and the OTEL_EXPORTER_* variables. The cause: {cause}"
    )
    return re.sub(r"//[^/\s]*@", "//", message)  # An address may hold a password.


Attributes = Mapping[str, str | int]


class Tracer:
    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline, self._tracer = pipeline, pipeline.provider.get_tracer("laplace_serve")

    def begin(self, name: str, headers: Iterable[tuple[str, str]]) -> "Trace":
        # An application in which ours is mounted may have made the request's span already.
        if (outer := trace.get_current_span()).get_span_context().is_valid:
            return Trace(self._tracer, outer, is_ours=False)
        carrier: dict[str, list[str]] = {}
        for key, value in headers:
            carrier.setdefault(key.lower(), []).append(value)
        span = self._tracer.start_span(name, propagate.extract(carrier), SpanKind.SERVER)
        return Trace(self._tracer, span, is_ours=True)


class Trace:
    def __init__(self, tracer: trace.Tracer, span: Span, *, is_ours: bool) -> None:
        self._tracer, self._span, self._is_ours = tracer, span, is_ours
        self.id = trace.format_trace_id(span.get_span_context().trace_id)
        self.is_sampled = span.is_recording()
        self._epoch = time.time_ns() - time.monotonic_ns()

    def describe(
        self, attributes: Attributes, *, name: str | None = None, fault: str | None = None
    ) -> None:
        """`fault` is an error's code, if the server is to blame for it."""
        self._span.set_attributes(attributes)
        if name and self._is_ours:
            self._span.update_name(name)
        if fault:
            _mark_failed(self._span, fault)

    def add_step(
        self, name: str, began: float, ended: float, attributes: Attributes, fault: str | None
    ) -> None:
        """A step that is over, with its times on the monotonic clock."""
        start, end = (self._epoch + round(each * 1e9) for each in (began, ended))
        parent = trace.set_span_in_context(self._span)
        span = self._tracer.start_span(name, parent, attributes=attributes, start_time=start)
        if fault:
            _mark_failed(span, fault)
        span.end(end)

    def end(self) -> None:
        if identifier := request_id.get():
            self._span.set_attribute("laplace_serve.request_id", identifier)
        if self._is_ours:
            self._span.end()


def _mark_failed(span: Span, code: str) -> None:
    span.set_attribute("error.type", code)
    span.set_status(StatusCode.ERROR)
