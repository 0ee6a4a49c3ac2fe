"""Each request's span. In the stack only while traces are on."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..base.logs import trace_id
from ..tracing.switch import traced_request
from .access import HEALTH_PATHS
from .responses import error_code, route_path

if TYPE_CHECKING:
    from ..tracing.spans import Trace

_NOT_TRACED = HEALTH_PATHS | {"/metrics"}


@dataclass
class TraceRequests:
    app: ASGIApp
    grpc_mark: str  # in the scope of a call that came over gRPC

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or route_path(scope) in _NOT_TRACED:
            trace_id.set(None)  # A task can inherit it from the connection's last request.
            return await self.app(scope, receive, send)
        status = 500

        async def note_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        headers = ((k.decode("latin-1"), v.decode("latin-1")) for k, v in scope["headers"])
        with traced_request(scope["method"], headers) as trace:
            try:
                return await self.app(scope, receive, note_status)
            finally:
                if trace and trace.is_sampled:
                    self._describe(trace, scope, status)

    def _describe(self, trace: "Trace", scope: Scope, status: int) -> None:
        if self.grpc_mark in scope:
            name = scope["path"].removeprefix("/")
            attributes = {"rpc.system.name": "grpc", "rpc.method": name}
        else:
            # The template, never the path or the query, where callers put keys.
            route = getattr(scope.get("route"), "path", None)
            name = route and f"{scope['method']} {route}"
            attributes = {
                "http.request.method": scope["method"],
                "http.route": route,
                "http.response.status_code": status,
            }
        code = attributes["laplace_serve.error_code"] = error_code(scope) or ""
        trace.describe(
            {key: value for key, value in attributes.items() if value},
            name=name,
            fault=(code or "internal_error") if status >= 500 else None,
        )
