"""Calls the endpoints that score images directly.

FastAPI's own layers do nothing for them, and would double the cost of refusing a request.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from fastapi.routing import APIRoute
from starlette.requests import Request
from starlette.routing import Match
from starlette.types import ASGIApp, Receive, Scope, Send

from ...models.base.errors import LaplaceServeError
from ..base.errors import internal_error
from .responses import error_response


@dataclass
class Shortcut:
    app: ASGIApp  # for all other requests
    routes: Sequence[APIRoute]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not (route := match(self.routes, scope)):
            return await self.app(scope, receive, send)
        try:
            response = await route.endpoint(Request(scope, receive))
        except LaplaceServeError as error:
            # Its frames hold the body, in a cycle that only a late garbage collection would free.
            response = error_response(scope, error.with_traceback(None))
        except Exception:
            await error_response(scope, internal_error())(scope, receive, send)
            raise  # for the log
        return await response(scope, receive, send)


def match(routes: Sequence[APIRoute], scope: Scope) -> APIRoute | None:
    """The route of a request, which is noted in its scope with the path's parameters."""
    for route in routes if scope.get("method") == "POST" else ():
        outcome, found = route.matches(scope)
        if outcome == Match.FULL:
            scope.update(found)
            return route
    return None
