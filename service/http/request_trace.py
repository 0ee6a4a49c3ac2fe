"""Each request's span. In the stack only while traces are on."""

from dataclasses import dataclass

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..base.logs import trace_id
from ..tracing.switch import traced_request
from .access import HEALTH_PATHS
from .responses import error_code, route_path

_NOT_TRACED = HEALTH_PATHS | {"/metrics"}


@dataclass
class TraceRequests:
    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or route_path(scope) in _NOT_TRACED:
            trace_id.set(None)  # A task can inherit it from the connection's last request.
            return await self.app(scope, receive, send)
        method, status = scope["method"], 500

        async def note_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        headers = ((k.decode("latin-1"), v.decode("latin-1")) for k, v in scope["headers"])
        with traced_request(method, headers) as trace:
            try:
                return await self.app(scope, receive, note_status)
            finally:
                if trace and trace.is_sampled:
                    # The template, never the path or the query, where callers put keys.
                    route, code = getattr(scope.get("route"), "path", None), error_code(scope)
                    attributes = {
                        "http.request.method": method,
                        "http.route": route,
                        "http.response.status_code": status,
                        "laplace_serve.error_code": code,
                    }
                    trace.describe(
                        {key: value for key, value in attributes.items() if value},
                        name=route and f"{method} {route}",
                        fault=(code or "internal_error") if status >= 500 else None,
                    )
