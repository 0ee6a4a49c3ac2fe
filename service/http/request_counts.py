"""Tells the metrics of each reply: its route, status and error code."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..base.errors import ServiceError, UnauthorizedError
from .access import HEALTH_PATHS
from .responses import error_code, route_path

_NOT_COUNTED = HEALTH_PATHS | {"/metrics"}


@dataclass
class CountRequests:
    app: ASGIApp
    count: Callable[[str, int, str | None], None]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or route_path(scope) in _NOT_COUNTED:
            return await self.app(scope, receive, send)
        scope.pop("route", None)  # that of a user's app, in which ours is mounted
        is_counted = False

        # Before the reply leaves, so that whoever has it finds it in the next scrape.
        def count_and_send(message: Message) -> Awaitable[None]:
            nonlocal is_counted
            if not is_counted:
                is_counted = True
                self._count(scope, message["status"])
            return send(message)

        try:
            return await self.app(scope, receive, count_and_send)
        finally:
            if not is_counted:
                self._count(scope, ServiceError.status)

    def _count(self, scope: Scope, status: int) -> None:
        route = getattr(scope.get("route"), "path", "unmatched")  # The template, never the path.
        if route.endswith(("/ready", "/ModelReady")):  # A model's own health check.
            return
        # The sign-in page is the one refusal that is not an error reply.
        fallback = UnauthorizedError if status == UnauthorizedError.status else ServiceError
        self.count(route, status, (error_code(scope) or fallback.code) if status >= 400 else None)
