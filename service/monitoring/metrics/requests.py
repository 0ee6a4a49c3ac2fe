"""Whole requests, counted by route and status and by error code."""

from collections import Counter
from collections.abc import Iterable, Iterator

from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from ....models.base.errors import ImageError, ImageTooLargeError
from ...base.errors import ServiceError
from .families import counter

_WATCHED_STATUSES = (200, 429, 500, 503, 504)


class RequestMetrics(Collector):
    def __init__(self) -> None:
        self._requests = Counter[tuple[str, int]]()
        codes = [ImageError.code, ImageTooLargeError.code, *_codes(ServiceError)]
        self._errors = Counter(dict.fromkeys(sorted(codes), 0))

    def watch(self, routes: Iterable[str]) -> None:
        """What alerts watch starts at 0, so that rate() sees the very first failure."""
        self._requests.update({(r, status): 0 for r in routes for status in _WATCHED_STATUSES})

    def count(self, route: str, status: int, error_code: str | None, times: int = 1) -> None:
        self._requests[route, status] += times
        if error_code:
            self._errors[error_code] += times

    def collect(self) -> Iterator[Metric]:
        requests = {(route, str(status)): n for (route, status), n in self._requests.items()}
        yield counter("requests_total", "Requests answered.", ("route", "status"), requests)
        errors = {(code,): count for code, count in self._errors.items()}
        yield counter("errors_total", "Requests that failed or were refused.", ("code",), errors)


def _codes(error: type[ServiceError]) -> Iterator[str]:
    yield error.code
    for kind in error.__subclasses__():
        yield from _codes(kind)
