"""The ASGI application: the routes, and the middleware around them."""

import atexit
import os
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI

from ..api import candidates, drift, feedback, flagged, health, models, overview, pages
from ..api.jobs import routes as jobs
from ..api.oip import routes as oip
from ..http.access import open_paths, warn_of_exposure
from ..http.openapi import describe_keys, put_forms_first
from ..http.responses import handle_errors
from ..http.shortcut import Shortcut
from ..tracing.switch import is_tracing, start_tracing, stop_tracing
from .backend import Backend
from .lifespan import StartOnFirstRequest
from .middleware import scoring_routes, with_middleware
from .settings import load_settings


def create_app(bundle: str | os.PathLike[str] | None = None, **options: Any) -> FastAPI:
    """The service as an ASGI application, to test, to mount or to run with another server.

    `options` are those of `laplace-serve serve`, as in `max_pixels=10**7`. The environment
    counts as it does there. It runs in this one process.
    """
    backend = Backend(load_settings(bundle=bundle, **options))
    warn_of_exposure(backend.settings)
    start_tracing(owns_log=False)
    atexit.register(stop_tracing)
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
        telemetry={"tracing": not is_tracing()},  # FastAPI's own span would stand in for ours.
    )
    scoring = scoring_routes(settings, backend.models, backend.scorer)
    monitor.requests.watch(route.path for route in scoring)
    app.router.routes += scoring
    for router in (
        oip.metadata_routes(backend.models, backend.drain),
        models.routes(backend.models),
        drift.routes(backend.models, monitor.drift),
        candidates.routes(backend.models, monitor.candidates),
        overview.routes(settings, monitor.overseer),
        jobs.routes(settings, backend.models, backend.jobs),
        feedback.routes(settings, backend.scorer.admission, monitor.feedback),
        flagged.routes(settings, backend.models, monitor.flagged, backend.budget),
        pages.routes(),
        health.routes(backend.models, backend.drain, monitor.prometheus),
    ):
        app.router.routes += router.routes
    put_forms_first(app)
    if settings.accepted_keys:
        describe_keys(app, open_paths(settings, pages.site()))
    handle_errors(app)
    direct = list(scoring)
    if settings.grpc_port is not None:
        from ..api.grpc import routes as grpc

        direct += grpc.metadata_routes(settings, backend.models, backend.drain)
        direct += grpc.health_routes(settings, backend.models, backend.drain)
    # Outside FastAPI's own outermost layer, so that its reply to a crash gets the request id too.
    routed = Shortcut(app.build_middleware_stack(), direct)
    app.middleware_stack = with_middleware(routed, settings, backend.drain, monitor.requests.count)
    return app
