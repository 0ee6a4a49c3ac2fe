"""The routes that score images.

The models here only describe the JSON for OpenAPI: `http/uploads.py` reads it, with kinder errors.
"""

import asyncio
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

import orjson
from fastapi import APIRouter, Body
from pydantic import BaseModel, Field
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ...models.base.errors import LaplaceServeError
from ...models.predictor import TOP_K
from ...models.results import Failure, Prediction, failure
from ..base.errors import ServiceError
from ..base.settings import Settings
from ..http import responses
from ..http.responses import (
    EXAMPLE_IMAGE,
    FILE,
    NDJSON,
    FalseFlagRate,
    Input,
    Source,
    TopK,
    add_upload_route,
    error_replies,
    error_response,
    form_of,
    json_response,
)
from ..http.uploads import model_name, read_body, read_contents, read_query, until_client_leaves
from ..inference.capacity import Ticket
from ..inference.items import Item, Options, Outcome, read_options
from ..inference.scorer import Image, Scorer
from ..registry.catalog import TRIAL_HEADER, ModelFinder, Route

# Up to here, parsing a body on the event loop is quicker than handing it to a thread.
_INLINE_BODY_BYTES = 2**19
_Base64 = Annotated[str, Field(description="The image file in base64, or as a data: URL.")]


class _Options(BaseModel, extra="forbid"):
    top_k: TopK | None = TOP_K
    false_flag_rate: FalseFlagRate = None
    source: Source | None = None


class NamedImage(BaseModel, extra="forbid"):
    image: _Base64
    input: Input = None
    id: str | int | None = Field(None, description="Another name for `input`.")


class ImageRequest(_Options, NamedImage):
    pass


class BatchRequest(_Options):
    images: list[_Base64 | NamedImage | Any] = Field(
        min_length=1, description="An entry of any other form gets an error in place of its result."
    )


class BatchReply(BaseModel):
    results: list[Prediction | Failure] = Field(description="In the order of the request.")


def _documents_image(
    body: Annotated[ImageRequest, Body(examples=[{"image": EXAMPLE_IMAGE}])],
) -> None: ...


def _documents_batch(
    body: Annotated[BatchRequest, Body(examples=[{"images": [EXAMPLE_IMAGE]}])],
) -> None: ...


def routes(settings: Settings, models: ModelFinder, scorer: Scorer) -> APIRouter:
    router = APIRouter(tags=["predictions"])
    endpoints = _Endpoints(settings, models, scorer)
    errors = error_replies(*responses.UPLOAD_ERRORS, 503, 504)
    lines = {
        "description": f"A result for each image. With `Accept: {NDJSON}`, one a line.",
        "content": {NDJSON: {"schema": responses.RESULT_LINE}},
    }
    for prefix, named in (("/v1", False), ("/v1/models/{name}", True)):
        query = [
            responses.documents_name if named else responses.documents_model,
            responses.documents_options,
        ]
        add_upload_route(
            router,
            f"{prefix}/predict",
            endpoints.predict,
            [*query, responses.documents_input, _documents_image],
            form_of("file", FILE) | {"application/octet-stream": FILE},
            operation_id="predict" + "_with_model" * named,
            summary="Score one image" + " with a named model" * named,
            response_model=Prediction,
            responses=errors,
        )
        add_upload_route(
            router,
            f"{prefix}/predict/batch",
            endpoints.predict_batch,
            [*query, _documents_batch],
            form_of("files", {"type": "array", "items": FILE, "minItems": 1}),
            operation_id="predict_batch" + "_with_model" * named,
            summary="Score several images" + " with a named model" * named,
            response_model=BatchReply,
            responses=errors | {200: lines},
        )
    return router


@dataclass(eq=False)
class _Endpoints:
    settings: Settings
    models: ModelFinder
    scorer: Scorer

    async def predict(self, request: Request) -> Response:
        with self.scorer.admission.ticket() as ticket:
            images, route, options = await self._read(request, ticket, batch=False)
            leaves = partial(until_client_leaves, request)
            [outcome] = await self.scorer.score(images, route, options, disconnect=leaves)
        if isinstance(outcome, LaplaceServeError):
            return error_response(request.scope, outcome)
        return json_response(outcome)

    async def predict_batch(self, request: Request) -> Response:
        with ExitStack() as held:
            ticket = held.enter_context(self.scorer.admission.ticket())
            images, route, options = await self._read(request, ticket, batch=True)
            leaves = partial(until_client_leaves, request)
            items = held.enter_context(
                self.scorer.submit(images, route, options, disconnect=leaves)
            )
            if NDJSON in request.headers.get("accept", "").lower() and await _has_a_line(items):
                seconds = self.settings.request_timeout + self.settings.idle_timeout
                return _Lines(items, held.pop_all(), seconds)
            outcomes = [await item.outcome for item in items]
        if fault := _server_fault(outcomes):
            return error_response(request.scope, fault)
        return json_response({"results": list(map(_result, items, outcomes))})

    async def _read(
        self, request: Request, ticket: Ticket, *, batch: bool
    ) -> tuple[list[Image], Route, Options]:
        settings, query = self.settings, read_query(request.scope["query_string"])
        model = model_name(query, request.path_params.get("name"))
        selection = await self.models.select(model, query.get("version"))
        route = selection.route(is_trial=TRIAL_HEADER in request.headers)
        predictor = route.primary
        options = read_options(query, predictor)  # A bad query is refused before the upload.

        body = await read_body(request, ticket, settings.body_limit, settings.upload_timeout)
        content_type = request.headers.get("content-type", "")
        parse = partial(
            read_contents, body, content_type, batch=batch, max_images=settings.image_limit
        )
        images, given = (
            parse() if len(body) <= _INLINE_BODY_BYTES else await asyncio.to_thread(parse)
        )
        if given:
            options = read_options(query | given, predictor)
        ticket.take(images=len(images))
        if not batch and "input" in query:
            images = [images[0]._replace(input=query["input"])]
        return images, route.suited_to(options.false_flag_rate, options.source), options


async def _has_a_line(items: Sequence[Item]) -> bool:
    """False if the server failed every image. A stream's status waits until that is ruled out."""
    for item in items:
        if not isinstance(await item.outcome, ServiceError):
            return True
    return False


def _server_fault(outcomes: Sequence[Outcome]) -> ServiceError | None:
    """Where the server answered nothing, a 200 would hide that from retries and monitoring."""
    if all(isinstance(each, LaplaceServeError) for each in outcomes):
        return next((each for each in outcomes if isinstance(each, ServiceError)), None)
    return None


def _result(item: Item, outcome: Outcome) -> Any:
    return failure(item.input, outcome) if isinstance(outcome, LaplaceServeError) else outcome


class _Lines(Response):
    """One result a line, in order, each as soon as it is known. Releases `held` at the end."""

    def __init__(self, items: list[Item], held: ExitStack, seconds: float) -> None:
        self._items, self._held, self._seconds = items, held, seconds
        self.background = None
        self.raw_headers = [(b"content-type", NDJSON.encode())]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # A client that stops reading must not keep its share of the queue for ever.
        with self._held, suppress(TimeoutError):
            async with asyncio.timeout(self._seconds):
                await self._send_lines(send)

    async def _send_lines(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        lines = bytearray()
        for item in self._items:
            if lines and not item.outcome.done():
                await send({"type": "http.response.body", "body": bytes(lines), "more_body": True})
                lines.clear()
            lines += orjson.dumps(_result(item, await item.outcome)) + b"\n"
        await send({"type": "http.response.body", "body": bytes(lines)})
