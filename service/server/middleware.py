"""What the whole application and a front end's part of it have in common."""

from collections.abc import Callable

from fastapi.routing import APIRoute
from starlette.types import ASGIApp

from ..api import pages, predict
from ..api.oip import routes as oip
from ..base.settings import Settings
from ..http.access import RequireKey
from ..http.drain import Drain, DrainMiddleware
from ..http.request_counts import CountRequests
from ..http.request_log import RequestLog
from ..inference.scorer import Scorer
from ..registry.catalog import ModelFinder


def scoring_routes(settings: Settings, models: ModelFinder, scorer: Scorer) -> list[APIRoute]:
    routers = (
        predict.routes(settings, models, scorer),
        oip.inference_routes(settings, models, scorer),
    )
    return [route for router in routers for route in router.routes if isinstance(route, APIRoute)]


def with_middleware(
    app: ASGIApp, settings: Settings, drain: Drain, count: Callable[[str, int, str | None], None]
) -> ASGIApp:
    """Pure ASGI only: Starlette's BaseHTTPMiddleware hides that a client has left."""
    app = DrainMiddleware(app, drain)
    if settings.accepted_keys:
        app = RequireKey(app, settings, pages.site())
    return RequestLog(CountRequests(app, count), settings)
