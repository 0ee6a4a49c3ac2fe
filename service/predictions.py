"""The routes that score images."""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import orjson
from fastapi import FastAPI
from fastapi.routing import APIRoute
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ..models.base.errors import LaplaceServeError
from ..models.results import failure
from .admission import Ticket
from .bodies import read_body
from .core import Core
from .errors import ServiceError
from .items import Item, Outcome
from .openapi import NDJSON, describe_prediction
from .options import model_name, read_options, read_query
from .responses import error_response, json_response
from .uploads import read_contents
from .waiting import submitted

# Up to here, parsing a body on the event loop is quicker than handing it to a thread.
_INLINE_BODY_BYTES = 2**19


class PlainRoute(APIRoute):
    """Listed in OpenAPI, but called with the bare request: FastAPI validates nothing."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        return self.endpoint


def add_prediction_routes(app: FastAPI, core: Core) -> None:
    async def predict(request: Request) -> Response:
        with core.admission.ticket() as ticket:
            items, source = await _read_items(core, request, ticket, batch=False)
            with submitted(core, items, source, request.scope):
                outcome = await items[0].outcome
        if isinstance(outcome, LaplaceServeError):
            return error_response(request.scope, outcome)
        return json_response(outcome)

    async def predict_batch(request: Request) -> Response:
        with ExitStack() as held:
            ticket = held.enter_context(core.admission.ticket())
            items, source = await _read_items(core, request, ticket, batch=True)
            held.enter_context(submitted(core, items, source, request.scope))
            if NDJSON in request.headers.get("accept", "").lower() and await _has_a_line(items):
                patience = core.settings.request_timeout + core.settings.idle_timeout
                return _Lines(items, held.pop_all(), patience)
            outcomes = [await item.outcome for item in items]
        if fault := _server_fault(outcomes):
            return error_response(request.scope, fault)
        return json_response({"results": list(map(_result, items, outcomes))})

    for prefix, named in (("/v1", False), ("/v1/models/{name}", True)):
        for path, endpoint in (("/predict", predict), ("/predict/batch", predict_batch)):
            app.router.add_api_route(
                prefix + path,
                endpoint,
                methods=["POST"],
                route_class_override=PlainRoute,
                **describe_prediction(batch=endpoint is predict_batch, named=named),
            )


async def _read_items(
    core: Core, request: Request, ticket: Ticket, *, batch: bool
) -> tuple[list[Item], str]:
    """The items, and the source that the request names."""
    query = read_query(request.scope["query_string"])
    model = model_name(query, request.path_params.get("name"))
    predictor = await core.models.find(model, query.get("version"))
    options = read_options(query, predictor)  # A bad query is refused before the upload.

    body = await read_body(request, ticket, core.settings)
    content_type = request.headers.get("content-type", "")
    parse = partial(
        read_contents, body, content_type, batch=batch, max_images=core.settings.image_limit
    )
    contents = parse() if len(body) <= _INLINE_BODY_BYTES else await asyncio.to_thread(parse)
    if contents.options:
        options = read_options(query | contents.options, predictor)
    ticket.take(images=len(contents.uploads))

    items = []
    for name, image in contents.uploads:
        input = name if batch else query.get("input", name)
        item = Item(predictor, None, input, options.top_k, options.false_flag_rate)
        if isinstance(image, bytes):
            item.image = image
        else:
            item.finish(image)
        items.append(item)
    return items, options.source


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

    def __init__(self, items: list[Item], held: ExitStack, patience: float) -> None:
        self._items, self._held, self._patience = items, held, patience
        self.background = None
        self.raw_headers = [(b"content-type", NDJSON.encode())]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # A client that stops reading must not keep its share of the queue for ever.
        with self._held, suppress(TimeoutError):
            async with asyncio.timeout(self._patience):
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
