"""Counts whole requests, by route and status and by error code."""

from collections import defaultdict
from collections.abc import Awaitable, Iterator

from fastapi import FastAPI
from prometheus_client import CollectorRegistry
from prometheus_client.core import Metric
from prometheus_client.registry import Collector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ...models.base.errors import ImageError, ImageTooLargeError
from ..errors import ServiceError, UnauthorizedError
from ..responses import ROUTER_CODES, error_code
from .families import counter

_UNMATCHED = "unmatched"
_NOT_COUNTED = frozenset({"/healthz", "/readyz", "/metrics", "/v2/health/live", "/v2/health/ready"})
_SCORING_ROUTES = ("/predict", "/predict/batch", "/infer")
_WATCHED_STATUSES = (200, 429, 500, 503, 504)


class CountRequests(Collector):
    """ASGI middleware around `inner`, which serves the routes of `app`."""

    def __init__(self, inner: ASGIApp, app: FastAPI, registry: CollectorRegistry) -> None:
        self._inner = inner
        # What alerts watch starts at 0, so that rate() sees the very first failure.
        paths = [getattr(route, "path", "") for route in app.routes]
        scoring = [path for path in paths if path.endswith(_SCORING_ROUTES)]
        self._requests = defaultdict(
            int, {(path, status): 0 for path in scoring for status in _WATCHED_STATUSES}
        )
        codes = [ImageError.code, ImageTooLargeError.code, *ROUTER_CODES, *_codes(ServiceError)]
        self._errors = defaultdict(int, dict.fromkeys(sorted(codes), 0))
        registry.register(self)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] in _NOT_COUNTED:
            return await self._inner(scope, receive, send)
        is_counted = False

        # Before the reply leaves, so that whoever has it finds it in the next scrape.
        def count_and_send(message: Message) -> Awaitable[None]:
            nonlocal is_counted
            if not is_counted:
                is_counted = True
                self._count(scope, message["status"])
            return send(message)

        try:
            return await self._inner(scope, receive, count_and_send)
        finally:
            if not is_counted:
                self._count(scope, ServiceError.status)

    def collect(self) -> Iterator[Metric]:
        requests = {(route, str(status)): n for (route, status), n in self._requests.items()}
        yield counter("requests_total", "Requests answered.", ("route", "status"), requests)
        errors = {(code,): count for code, count in self._errors.items()}
        yield counter("errors_total", "Requests that failed or were refused.", ("code",), errors)

    def _count(self, scope: Scope, status: int) -> None:
        route = getattr(scope.get("route"), "path", _UNMATCHED)  # The template, never the path.
        if route.endswith("/ready"):  # A model's own probe.
            return
        self._requests[route, status] += 1
        if status >= 400:
            # The sign-in page is the one refusal that is not an error reply.
            fallback = UnauthorizedError if status == UnauthorizedError.status else ServiceError
            self._errors[error_code(scope) or fallback.code] += 1


def _codes(error: type[ServiceError]) -> Iterator[str]:
    yield error.code
    for kind in error.__subclasses__():
        yield from _codes(kind)
