"""The methods, as routes whose bodies are protobuf messages."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from fastapi.routing import APIRoute
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Match
from starlette.types import Scope

from ....models.base.errors import quoted
from ...base.errors import ModelUnavailableError, UnknownModelError, UnknownRouteError
from ...base.settings import Settings
from ...http.bodies import stream_body
from ...http.drain import Drain
from ...inference.scorer import Scorer
from ...registry.catalog import ModelFinder, Models
from ..health import all_can_score, any_can_score
from ..oip.metadata import describe_model, describe_server
from .inference import MAX_FIELD_BYTES, infer
from .messages import decode, encode
from .methods import HEALTH_SERVICE, INFER, IS_GRPC, SERVICE, WATCH

_SERVING, _NOT_SERVING, _SERVICE_UNKNOWN = 1, 2, 3
_WATCH_SECONDS = 0.2


class _Method(APIRoute):
    """A route that the HTTP port does not have."""

    def __init__(self, path: str, endpoint: Callable[[Request], Awaitable[Response]]) -> None:
        super().__init__(path, endpoint, methods=["POST"], include_in_schema=False)

    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        return super().matches(scope) if IS_GRPC in scope else (Match.NONE, {})


def inference_route(settings: Settings, models: ModelFinder, scorer: Scorer) -> APIRoute:
    async def model_infer(request: Request) -> Response:
        return await infer(request, settings, models, scorer)

    return _Method(INFER, model_infer)


def metadata_routes(settings: Settings, models: Models, drain: Drain) -> list[APIRoute]:
    async def server_live(request: Request) -> Response:
        return _yes_or_no(not models.is_beyond_repair())

    async def server_ready(request: Request) -> Response:
        return _yes_or_no(all_can_score(models) and not drain.has_begun)

    async def server_metadata(request: Request) -> Response:
        return Response(encode("ServerMetadataResponse", **describe_server().model_dump()))

    async def model_ready(request: Request) -> Response:
        asked = await _read("ModelRequest", request, settings)
        try:
            predictor = await models.find(asked.name, asked.version or None)
        except (UnknownModelError, ModelUnavailableError):  # Over REST, clients say no to these.
            return _yes_or_no(False)
        return _yes_or_no(models.can_score(predictor) and not drain.has_begun)

    async def model_metadata(request: Request) -> Response:
        asked = await _read("ModelRequest", request, settings)
        metadata = describe_model(models, await models.find(asked.name, asked.version or None))
        fields = metadata.model_dump(exclude={"alternative_inputs"})
        fields["properties"] = [{"key": k, "value": v} for k, v in metadata.properties.items()]
        return Response(encode("ModelMetadataResponse", **fields))

    return [
        _Method(f"/{SERVICE}/ServerLive", server_live),
        _Method(f"/{SERVICE}/ServerReady", server_ready),
        _Method(f"/{SERVICE}/ServerMetadata", server_metadata),
        _Method(f"/{SERVICE}/ModelReady", model_ready),
        _Method(f"/{SERVICE}/ModelMetadata", model_metadata),
    ]


def health_routes(settings: Settings, models: Models, drain: Drain) -> list[APIRoute]:
    """grpc.health.v1, which says what /readyz says."""

    def status_of(service: str) -> int:
        if service not in ("", SERVICE):
            return _SERVICE_UNKNOWN
        return _SERVING if any_can_score(models) and not drain.has_begun else _NOT_SERVING

    async def changes(service: str) -> AsyncIterator[bytes]:
        told = None
        while True:
            if (status := status_of(service)) != told:
                told = status
                yield encode("HealthCheckResponse", status=status)
            await asyncio.sleep(_WATCH_SECONDS)

    async def check(request: Request) -> Response:
        service = (await _read("HealthCheckRequest", request, settings)).service
        if (status := status_of(service)) == _SERVICE_UNKNOWN:
            raise UnknownRouteError(
                f"There is no service {quoted(service)}. Name none, or {SERVICE!r}."
            )
        return Response(encode("HealthCheckResponse", status=status))

    async def watch(request: Request) -> Response:
        service = (await _read("HealthCheckRequest", request, settings)).service
        return StreamingResponse(changes(service))

    return [_Method(f"/{HEALTH_SERVICE}/Check", check), _Method(WATCH, watch)]


async def _read(kind: str, request: Request, settings: Settings) -> Any:
    pieces = stream_body(request, MAX_FIELD_BYTES, settings.upload_timeout)
    return decode(kind, b"".join([piece async for piece in pieces]))


def _yes_or_no(answer: bool) -> Response:
    return Response(encode("YesOrNo", answer=answer))
