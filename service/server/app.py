"""The ASGI application, and the wiring of all that a server has once.

`Shortcut` takes a request to score images past FastAPI, to the routes of scoring.py. All others go
on to the routers of `build_app`. docs/architecture.md follows a request.
"""

import asyncio
import atexit
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from importlib.metadata import version

from fastapi import FastAPI
from starlette.types import ASGIApp, Receive, Scope, Send

from ...models.base.processes import MemoryHandle, trim_own_heap
from ...models.images.memory import Budget
from ..api import feedback, flagged, jobs, oip, pages, status
from ..base.settings import Settings
from ..base.state import state_folder
from ..http.access import open_paths, possible_owners, warn_of_exposure
from ..http.middleware import Drain, Shortcut
from ..http.responses import complete_openapi, handle_errors
from ..inference.guards import Guards
from ..inference.scheduler import Capacity, decode_bytes, uses_gpu
from ..inference.scorer import Admission, Scorer
from ..jobs.manager import Jobs
from ..jobs.runner import JobScorer
from ..monitoring import Monitor
from ..registry.catalog import Models
from ..registry.loader import Opener, opener
from ..tracing import is_tracing, start_tracing, stop_tracing
from .scoring import scoring_routes, with_middleware


def embedded_app(settings: Settings) -> FastAPI:
    """For `create_app`: the application as another server runs it."""
    if "port" not in settings.model_fields_set:  # The default is not its own, nor is that folder.
        settings = settings.model_copy(update={"port": 0})
    backend = Backend(settings)
    warn_of_exposure(backend.settings)
    start_tracing(owns_log=False)
    atexit.register(stop_tracing)
    app = build_app(backend)
    assert app.middleware_stack is not None
    app.middleware_stack = _StartOnFirstRequest(app.middleware_stack, backend.running)
    return app


class Backend:
    """Makes the parts, and hands each the few that it uses. No part knows this class."""

    def __init__(
        self,
        settings: Settings,
        *,
        open: Opener | None = None,
        admission: Admission | None = None,
        job_scorer: JobScorer | None = None,
        children: Callable[[], Iterable[int]] = tuple,
        guard_table: MemoryHandle | None = None,
    ) -> None:
        """Blocks until the models are loaded. The keywords are for a parent of other processes."""
        self.settings = settings
        self.models = models = Models(settings, open or opener(settings))
        admission = admission or Admission(settings)
        state = state_folder(settings)
        self.guards = Guards(state, settings.drift_burst, guard_table)
        self.guards.restore()
        self.monitor = Monitor(
            settings, models, admission, self.guards, lambda: self.jobs.counts(), children
        )
        self.budget = Budget(decode_bytes(settings), after_large=trim_own_heap)
        capacity = Capacity.plan(settings, on_gpu=any(map(uses_gpu, models)))
        self.scorer = Scorer(
            settings, capacity, admission, models.health, self.monitor, self.budget, self.guards
        )
        self._scores_here = job_scorer is None
        owners = partial(possible_owners, settings)
        self.jobs = Jobs(settings, state, models, job_scorer or self.scorer, owners)
        self.drain = Drain()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        if self._scores_here:
            self.scorer.scheduler.start()
        self.monitor.flagged.start()
        try:
            async with self.models.watching(), self.jobs.running():
                yield
        finally:
            await self.scorer.scheduler.stop()
            await self.monitor.flagged.stop()

    def end_drain(self) -> None:
        self.scorer.scheduler.close()
        self.drain.end()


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
        status.model_routes(settings, backend.models, monitor),
        jobs.routes(settings, backend.models, backend.jobs),
        feedback.routes(settings, backend.scorer.admission, monitor.feedback),
        flagged.routes(settings, backend.models, monitor.flagged, backend.budget),
        pages.routes(),
        status.health_routes(backend.models, backend.drain, monitor.prometheus),
    ):
        app.router.routes += router.routes
    complete_openapi(app, open_paths(settings, pages.site()) if settings.accepted_keys else None)
    handle_errors(app)
    direct = list(scoring)
    if settings.grpc_port is not None:
        from ..api import grpc_routes

        direct += grpc_routes.metadata_routes(settings, backend.models, backend.drain)
    # Outside FastAPI's own outermost layer, so that its reply to a crash gets the request id too.
    routed = Shortcut(app.build_middleware_stack(), direct)
    app.middleware_stack = with_middleware(routed, settings, backend.drain, monitor.requests.count)
    return app


class _StartOnFirstRequest:
    """Runs the backend from the first request on, where no lifespan event has started it.

    A mounted application gets no such event, nor does that of a TestClient outside `with`.
    """

    def __init__(
        self, app: ASGIApp, running: Callable[[], AbstractAsyncContextManager[None]]
    ) -> None:
        self._app, self._running = app, running
        self._has_lifespan = False
        self._task: asyncio.Task[None] | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            self._has_lifespan = True
            try:
                return await self._app(scope, receive, send)
            finally:
                self._has_lifespan = False
        if not self._has_lifespan:
            if self._task is None or self._task.done():
                self._started = asyncio.Event()
                self._task = asyncio.create_task(self._run())
            await self._started.wait()
            if self._task.done():
                self._task.result()  # Raises what stopped the start.
        return await self._app(scope, receive, send)

    async def _run(self) -> None:
        try:
            async with self._running():
                self._started.set()
                await asyncio.Future()
        finally:
            self._started.set()
