"""The drift verdict, for users with no Prometheus."""

from fastapi import FastAPI

from ..core import Core
from ..openapi import error_replies
from .report import DriftReport
from .watch import DriftWatch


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
    async def judge_drift(name: str, version: str | None = None) -> DriftReport:
        """Whether this replica's recent live traffic was flagged more than chance allows."""
        return watch.report(await core.models.find(name, version or None))
