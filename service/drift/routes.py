"""The drift verdict, for users with no Prometheus."""

from typing import Annotated

from fastapi import FastAPI, Query

from ..core import Core
from ..openapi import error_replies
from .formula import WINDOW_SECONDS
from .report import DriftReport
from .watch import DriftWatch
from .window import window_seconds

_WINDOW = Query(description="Seconds, or a time such as 15m or 1h, up to 1d. By default 5m.")


def add_drift_routes(app: FastAPI, core: Core) -> None:
    watch = DriftWatch(core)
    core.observers.append(watch.observe)
    core.metrics.registry.register(watch)

    @app.get(
        "/v1/models/{name}/drift",
        tags=["models"],
        operation_id="judge_drift",
        responses=error_replies(404, 422, 503),
    )
    async def judge_drift(
        name: str, version: str | None = None, window: Annotated[str | None, _WINDOW] = None
    ) -> DriftReport:
        """Whether this replica's recent live traffic has drifted, why, and its likely accuracy."""
        seconds = window_seconds(window) if window else WINDOW_SECONDS
        return watch.report(await core.models.find(name, version or None), seconds)
