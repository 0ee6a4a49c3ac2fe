"""What the whole application and a front end's part of it have in common."""

from collections.abc import Callable

from fastapi import FastAPI
from starlette.routing import BaseRoute

from ..api import pages, predict
from ..api.oip import routes as oip
from ..base.settings import Settings
from ..http.access import RequireKey
from ..http.drain import Drain, DrainMiddleware
from ..http.request_counts import CountRequests
from ..http.request_log import RequestLog
from ..http.responses import handle_errors
from ..inference.scorer import Scorer
from ..registry.catalog import ModelFinder


def scoring_routes(settings: Settings, models: ModelFinder, scorer: Scorer) -> list[BaseRoute]:
    routers = (
        predict.routes(settings, models, scorer),
        oip.inference_routes(settings, models, scorer),
    )
    return [route for router in routers for route in router.routes]


def add_middleware(
    app: FastAPI, settings: Settings, drain: Drain, count: Callable[[str, int, str | None], None]
) -> None:
    handle_errors(app)
    # Pure ASGI middleware only: BaseHTTPMiddleware hides that a client has left.
    app.add_middleware(DrainMiddleware, drain=drain)
    if settings.accepted_keys:
        app.add_middleware(RequireKey, settings=settings, site=pages.site())
    # Outside FastAPI's own outermost layer, so that its reply to a crash gets the request id too.
    app.middleware_stack = RequestLog(CountRequests(app.build_middleware_stack(), count), settings)
