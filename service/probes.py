"""The routes that orchestrators and Prometheus call. None of them waits for a worker."""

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


def add_probe_routes(app: FastAPI, core: Core) -> None:
    @app.head("/healthz", include_in_schema=False)
    @app.get("/healthz", tags=["probes"], operation_id="health")
    async def health() -> Liveness:
        """Whether the process answers."""
        return Liveness(live=True)

    @app.head("/readyz", include_in_schema=False)
    @app.get(
        "/readyz",
        tags=["probes"],
        operation_id="readiness",
        responses={503: {"model": Readiness, "description": "The server is shutting down."}},
    )
    async def readiness(response: Response) -> Readiness:
        """Whether to send traffic here. A full queue does not make the server unready."""
        response.status_code = 503 if core.draining else 200
        return Readiness(ready=not core.draining)

    @app.get("/metrics", tags=["probes"], operation_id="metrics", response_class=PlainTextResponse)
    async def metrics(request: Request) -> Response:
        """Prometheus metrics."""
        encode, content_type = choose_encoder(request.headers.get("accept", ""))
        core.metrics.follow_models()
        return Response(encode(core.metrics.registry), headers={"Content-Type": content_type})
