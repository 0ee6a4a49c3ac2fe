"""The ASGI application: the routes, and the middleware around them."""

import os
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI

from ..api import drift, feedback, flagged, health, models, pages, predict
from ..api.jobs import routes as jobs
from ..api.oip import routes as oip
from ..http.access import RequireKey, open_paths, warn_of_exposure
from ..http.drain import DrainMiddleware
from ..http.openapi import describe_keys, put_forms_first
from ..http.request_counts import CountRequests
from ..http.request_log import RequestLog
from ..http.responses import handle_errors
from .backend import Backend
from .lifespan import StartOnFirstRequest
from .settings import load_settings


def create_app(bundle: str | os.PathLike[str] | None = None, **options: Any) -> FastAPI:
    """The service as an ASGI application, to test, to mount or to run with another server.

    `options` are those of `laplace-serve serve`, as in `max_pixels=10**7`. The environment
    counts as it does there.
    """
    backend = Backend(load_settings(bundle=bundle, **options))
    warn_of_exposure(backend.settings)
    app = build_app(backend)
    assert app.middleware_stack is not None
    app.middleware_stack = StartOnFirstRequest(app.middleware_stack, backend.running)
    return app


def build_app(backend: Backend) -> FastAPI:
    settings, monitor = backend.settings, backend.monitor
    app = FastAPI(
        title="laplace-serve",
        summary="An image's label, a calibrated confidence and an out-of-distribution flag.",
        version=version("laplace-serve"),
        lifespan=lambda _: backend.running(),
        docs_url=None,
        redoc_url=None,
    )
    scoring = [
        *predict.routes(settings, backend.models, backend.scorer).routes,
        *oip.inference_routes(settings, backend.models, backend.scorer).routes,
    ]
    monitor.requests.watch(getattr(route, "path", "") for route in scoring)
    app.router.routes[:0] = scoring  # First, because routes are tried in order.
    for router in (
        oip.metadata_routes(backend.models, backend.drain),
        models.routes(backend.models),
        drift.routes(backend.models, monitor.drift),
        jobs.routes(settings, backend.models, backend.jobs),
        feedback.routes(settings, backend.scorer.admission, monitor.feedback),
        flagged.routes(monitor.flagged),
        pages.routes(),
        health.routes(backend.models, backend.drain, monitor.prometheus),
    ):
        app.router.routes += router.routes
    handle_errors(app)
    put_forms_first(app)

    # Pure ASGI middleware only: BaseHTTPMiddleware hides that a client has left.
    app.add_middleware(DrainMiddleware, drain=backend.drain)
    if settings.accepted_keys:
        app.add_middleware(RequireKey, settings=settings, site=pages.site())
        describe_keys(app, open_paths(settings, pages.site()))
    # Outside FastAPI's own outermost layer, so that its reply to a crash gets the request id too.
    counted = CountRequests(app.build_middleware_stack(), monitor.requests.count)
    app.middleware_stack = RequestLog(counted, settings)
    return app
