"""The routes that orchestrators and Prometheus call. None of them waits for a worker."""

from typing import Any

from fastapi import FastAPI
from prometheus_client.exposition import choose_encoder
from pydantic import BaseModel
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from .core import Core


class Liveness(BaseModel):
    live: bool


class Readiness(BaseModel):
    ready: bool


NOT_LIVE: dict[int | str, dict[str, Any]] = {
    503: {"model": Liveness, "description": "The engine has failed, and only a restart can help."}
}


def liveness(core: Core, response: Response) -> Liveness:
    is_live = not core.models.is_beyond_repair()
    response.status_code = 200 if is_live else 503
    return Liveness(live=is_live)


def readiness(core: Core, response: Response, *, can_score: bool) -> Readiness:
    is_ready = can_score and not core.draining
    response.status_code = 200 if is_ready else 503
    return Readiness(ready=is_ready)


def add_probe_routes(app: FastAPI, core: Core) -> None:
    @app.head("/healthz", include_in_schema=False)
    @app.get("/healthz", tags=["probes"], operation_id="health", responses=NOT_LIVE)
    async def health(response: Response) -> Liveness:
        """Whether the process should be left running."""
        return liveness(core, response)

    @app.head("/readyz", include_in_schema=False)
    @app.get(
        "/readyz",
        tags=["probes"],
        operation_id="readiness",
        responses={503: {"model": Readiness, "description": "Shutting down, or no model works."}},
    )
    async def ready(response: Response) -> Readiness:
        """Whether to send traffic here. One working model is enough, even with a full queue."""
        return readiness(core, response, can_score=any(map(core.models.can_score, core.models)))

    @app.get("/metrics", tags=["probes"], operation_id="metrics", response_class=PlainTextResponse)
    async def metrics(request: Request) -> Response:
        """Prometheus metrics."""
        encode, content_type = choose_encoder(request.headers.get("accept", ""))
        core.metrics.follow_models()
        return Response(encode(core.metrics.registry), headers={"Content-Type": content_type})
