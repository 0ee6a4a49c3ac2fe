"""The routes and the middleware of a request to score images.

Apart from app.py, so that a front end need not load monitoring and jobs: 15 MiB for each.
"""

from fastapi.routing import APIRoute
from starlette.types import ASGIApp

from ..api import oip, pages, predict
from ..base.settings import Settings
from ..http.access import RefuseOtherSites, RequireKey
from ..http.middleware import Count, Drain, RequestMiddleware
from ..inference.scorer import Scorer
from ..registry.catalog import ModelFinder


def scoring_routes(settings: Settings, models: ModelFinder, scorer: Scorer) -> list[APIRoute]:
    routers = (
        predict.routes(settings, models, scorer),
        oip.inference_routes(settings, models, scorer),
    )
    routes = [route for router in routers for route in router.routes if isinstance(route, APIRoute)]
    if settings.grpc_port is not None:
        from ..api import grpc_routes  # It needs a newer protobuf than onnx does.

        routes.append(grpc_routes.inference_route(settings, models, scorer))
    return routes


def with_middleware(app: ASGIApp, settings: Settings, drain: Drain, count: Count) -> ASGIApp:
    """Pure ASGI only: Starlette's BaseHTTPMiddleware hides that a client has left."""
    if settings.accepted_keys:
        app = RequireKey(app, settings, pages.site())
    else:
        app = RefuseOtherSites(app, settings)
    return RequestMiddleware(app, settings, drain, count)
