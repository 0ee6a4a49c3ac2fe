"""The ASGI application."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version

from fastapi import FastAPI
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .access import add_access_control
from .core import Core
from .descriptions import add_description_routes
from .drift import add_drift_routes
from .errors import ShuttingDownError
from .feedback import add_feedback_route
from .flagged import Flagged, add_flagged_routes
from .jobs import Jobs, add_job_routes
from .logs import RequestLog
from .metrics import CountRequests
from .oip import add_inference_routes
from .pages import add_page_routes
from .predictions import add_prediction_routes
from .probes import add_probe_routes
from .responses import error_response, handle_errors


def create_app(core: Core) -> FastAPI:
    jobs = Jobs(core)
    flagged = Flagged(core)
    core.metrics.count_jobs = jobs.counts

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        core.scheduler.start()
        try:
            async with core.models.watching(), jobs.running(), flagged.running():
                yield
        finally:
            await core.scheduler.stop()

    app = FastAPI(
        title="laplace-serve",
        summary="An image's label, a calibrated confidence and an out-of-distribution flag.",
        version=version("laplace-serve"),
        lifespan=lifespan,
        docs_url=None,
        redoc_url=None,
    )
    add_prediction_routes(app, core)  # First, because routes are tried in order.
    add_inference_routes(app, core)
    add_description_routes(app, core)
    add_drift_routes(app, core)
    add_job_routes(app, jobs)
    add_feedback_route(app, core, flagged)
    add_flagged_routes(app, flagged)
    add_page_routes(app, core)
    add_probe_routes(app, core)
    handle_errors(app)
    # Pure ASGI middleware only: BaseHTTPMiddleware hides that a client has left.
    app.add_middleware(_Draining, core=core)
    add_access_control(app, core)
    # Outside FastAPI's own outermost layer, so that its reply to a crash gets the request id too.
    counted = CountRequests(app.build_middleware_stack(), app, core.metrics.registry)
    app.middleware_stack = RequestLog(counted, core.settings)
    return app


class _Draining:
    """Moves clients to another replica before their connection is cut."""

    def __init__(self, app: ASGIApp, core: Core) -> None:
        self._app, self._core = app, core

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_replied = False

        async def send_reply(message: Message) -> None:
            nonlocal has_replied
            if message["type"] == "http.response.start":
                has_replied = True
                if self._core.draining:
                    message["headers"] = [*message["headers"], (b"connection", b"close")]
            await send(message)

        try:
            await self._app(scope, receive, send_reply)
        except asyncio.CancelledError:  # Uvicorn's last resort, which it would answer with 500.
            if scope["type"] != "http" or not self._core.draining:
                raise
            if not has_replied:
                await error_response(scope, ShuttingDownError())(scope, receive, send_reply)
