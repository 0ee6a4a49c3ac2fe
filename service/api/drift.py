"""The drift verdict, for users with no Prometheus."""

from typing import Annotated

from fastapi import APIRouter, Query

from ..http.openapi import error_replies
from ..monitoring.drift.formula import WINDOW_SECONDS
from ..monitoring.drift.monitor import DriftMonitor
from ..monitoring.drift.report import DriftReport
from ..monitoring.drift.window import window_seconds
from ..registry.catalog import Models

_WINDOW = Query(description="Seconds, or a time such as 15m or 1h, up to 7d. By default 5m.")


def routes(models: Models, drift: DriftMonitor) -> APIRouter:
    router = APIRouter(tags=["models"], responses=error_replies(404, 422, 503))

    @router.get("/v1/models/{name}/drift", operation_id="judge_drift")
    async def judge_drift(
        name: str, version: str | None = None, window: Annotated[str | None, _WINDOW] = None
    ) -> DriftReport:
        """Whether this replica's live traffic has changed: guard, flags, classes and accuracy."""
        seconds = window_seconds(window) if window else WINDOW_SECONDS
        return drift.report(await models.find(name, version or None), seconds)

    return router
