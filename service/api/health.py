"""The routes that orchestrators and Prometheus call. None of them waits for a worker."""

from fastapi import APIRouter
from prometheus_client import CollectorRegistry
from prometheus_client.exposition import choose_encoder
from pydantic import BaseModel
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from ..http.bodies import Drain
from ..http.responses import error_replies
from ..registry.catalog import Models


class Liveness(BaseModel):
    live: bool


class Readiness(BaseModel):
    ready: bool


def any_can_score(models: Models) -> bool:
    return any(map(models.can_score, models))


def all_can_score(models: Models) -> bool:
    return all(models.can_score(rollout.serving) for rollout in models.rollouts())


def routes(models: Models, drain: Drain, registry: CollectorRegistry) -> APIRouter:
    router = APIRouter(tags=["health"])
    not_live = error_replies(own={503: "Only a restart can mend the engine."}, model=Liveness)
    not_ready = error_replies(own={503: "Shutting down, or unable to score."}, model=Readiness)

    def readiness(response: Response, can_score: bool) -> Readiness:
        is_ready = can_score and not drain.has_begun
        response.status_code = 200 if is_ready else 503
        return Readiness(ready=is_ready)

    @router.head("/healthz", include_in_schema=False)
    @router.get("/v2/health/live", operation_id="v2_server_live", responses=not_live)
    @router.get("/healthz", operation_id="health", responses=not_live)
    async def health(response: Response) -> Liveness:
        """Whether the process should be left running."""
        is_live = not models.is_beyond_repair()
        response.status_code = 200 if is_live else 503
        return Liveness(live=is_live)

    @router.head("/readyz", include_in_schema=False)
    @router.get("/readyz", operation_id="readiness", responses=not_ready)
    async def ready(response: Response) -> Readiness:
        """Whether to send traffic here. One working model is enough, even with a full queue."""
        return readiness(response, any_can_score(models))

    @router.get("/v2/health/ready", operation_id="v2_server_ready", responses=not_ready)
    async def all_ready(response: Response) -> Readiness:
        """Whether all models are ready, as the Open Inference Protocol has it."""
        return readiness(response, all_can_score(models))

    @router.get("/metrics", operation_id="metrics", response_class=PlainTextResponse)
    async def metrics(request: Request) -> Response:
        """Prometheus metrics."""
        encode, content_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(registry), headers={"Content-Type": content_type})

    return router
