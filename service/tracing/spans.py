"""A request's span, and the spans of the steps that it waited for."""

import time
from collections.abc import Iterable, Mapping

from opentelemetry import propagate, trace
from opentelemetry.trace import Span, SpanKind, StatusCode

from ..base.logs import request_id
from .export import Pipeline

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
