"""What the whole application and a front end's part of it have in common."""

from collections.abc import Callable

from fastapi.routing import APIRoute
from starlette.types import ASGIApp

from ..api import oip, pages, predict
from ..base.settings import Settings
from ..http.access import RefuseOtherSites, RequireKey
from ..http.bodies import Drain, DrainMiddleware
from ..http.middleware import IS_GRPC, CountRequests, RequestLog, TraceRequests
from ..inference.scorer import Scorer
from ..registry.catalog import ModelFinder
from ..tracing.switch import is_tracing


def scoring_routes(settings: Settings, models: ModelFinder, scorer: Scorer) -> list[APIRoute]:
    routers = (
        predict.routes(settings, models, scorer),
        oip.inference_routes(settings, models, scorer),
    )
    routes = [route for router in routers for route in router.routes if isinstance(route, APIRoute)]
    if settings.grpc_port is not None:
        from ..api import grpc_routes as grpc  # It needs a newer protobuf than onnx does.

        routes.append(grpc.inference_route(settings, models, scorer))
    return routes


def with_middleware(
    app: ASGIApp, settings: Settings, drain: Drain, count: Callable[[str, int, str | None], None]
) -> ASGIApp:
    """Pure ASGI only: Starlette's BaseHTTPMiddleware hides that a client has left."""
    app = DrainMiddleware(app, drain)
    if settings.accepted_keys:
        app = RequireKey(app, settings, pages.site())
    else:
        app = RefuseOtherSites(app, settings)
    app = RequestLog(CountRequests(app, count), settings)
    return TraceRequests(app, IS_GRPC) if is_tracing() else app
