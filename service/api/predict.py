"""The routes under /v1 that score images, which come raw, in a form or in JSON.

The models here only describe the JSON for OpenAPI. `_BodyReader` reads it, so that a wrong entry
spoils only its own result, and keeps its name.
"""

import asyncio
import re
from collections.abc import Collection, Sequence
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

from ...models.base.errors import ImageError, LaplaceServeError, quoted
from ...models.io.files import REFUSALS, file_kind
from ...models.predictor import TOP_K
from ...models.results import Failure, Prediction, failure
from ..base.errors import InvalidRequestError, ServiceError, TooManyImagesError, closest
from ..base.settings import Settings
from ..http import responses, uploads
from ..http.responses import EXAMPLE_IMAGE, FILE, NDJSON, add_upload_route, form_of, json_response
from ..inference.items import Item, Options, Outcome, read_options
from ..inference.scorer import Image, Scorer, Ticket
from ..registry.catalog import TRIAL_HEADER, ModelFinder, Route

_FILE_FIELDS = ("file", "files", "files[]")
_IMAGE_KEYS = ("image", "input", "id")
_OPTION_BYTES = 1024  # More than any valid value has.
_JSON_START = re.compile(rb"(\xef\xbb\xbf)?\s{0,256}\{")
_SEND_ONE = (
    'Send the image as the body, as the multipart field "file", or as JSON {"image": base64}.'
)
_SEND_MANY = 'Send multipart fields named "files", or JSON {"images": [base64, …]}.'
_Base64 = Annotated[str, Field(description="The image file in base64, or as a data: URL.")]
_Contents = tuple[list[Image], dict[str, Any]]  # the images of a body, and its options


class _Options(BaseModel, extra="forbid"):
    top_k: responses.TopK | None = TOP_K
    false_flag_rate: responses.FalseFlagRate = None
    source: responses.Source | None = None


class NamedImage(BaseModel, extra="forbid"):
    image: _Base64
    input: responses.Input = None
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
    errors = responses.error_replies(*responses.UPLOAD_ERRORS, 503, 504)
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
            leaves = partial(uploads.until_client_leaves, request)
            [outcome] = await self.scorer.score(images, route, options, disconnect=leaves)
        if isinstance(outcome, LaplaceServeError):
            raise outcome
        return json_response(outcome)

    async def predict_batch(self, request: Request) -> Response:
        with ExitStack() as held:
            ticket = held.enter_context(self.scorer.admission.ticket())
            images, route, options = await self._read(request, ticket, batch=True)
            leaves = partial(uploads.until_client_leaves, request)
            items = held.enter_context(self.scorer.submit(images, route, options, leaves))
            if NDJSON in request.headers.get("accept", "").lower() and await _has_a_line(items):
                seconds = self.settings.request_timeout + self.settings.idle_timeout
                return _Lines(items, held.pop_all(), seconds)
            outcomes = [await item.outcome for item in items]
        # Where the server answered nothing, a 200 would hide that from retries and monitoring.
        faults = [each for each in outcomes if isinstance(each, ServiceError)]
        if faults and all(isinstance(each, LaplaceServeError) for each in outcomes):
            raise faults[0]
        return json_response({"results": list(map(_result, items, outcomes))})

    async def _read(
        self, request: Request, ticket: Ticket, *, batch: bool
    ) -> tuple[list[Image], Route, Options]:
        settings = self.settings
        query = uploads.read_query(request.scope["query_string"], request.path_params.get("name"))
        selection = await self.models.select(query.get("model"), query.get("version"))
        route = selection.route(is_trial=TRIAL_HEADER in request.headers)
        options = read_options(query, route.primary)  # A bad query is refused before the upload.

        body = await uploads.read_body(
            request, ticket, settings.body_limit, settings.upload_timeout
        )
        reader = _BodyReader(batch, settings.image_limit)
        content_type = request.headers.get("content-type", "")
        images, given = await uploads.run_parser(len(body), reader.read, body, content_type)
        if given:
            options = read_options(query | given, route.primary)
        ticket.take(images=len(images))
        if not batch and "input" in query:
            images = [images[0]._replace(input=query["input"])]
        return images, route.suited_to(options.false_flag_rate, options.source), options


class _BodyReader:
    """Finds one image in a body, or for a batch from one to `max_images`."""

    def __init__(self, batch: bool, max_images: int) -> None:
        self._batch, self._max_images = batch, max_images
        self._how_to_send = _SEND_MANY if batch else _SEND_ONE

    def read(self, body: bytes, content_type: str) -> _Contents:
        # The bytes count for more than their label: curl calls every body a form.
        label = content_type.partition(";")[0].strip().lower()
        if not body:
            images, options = [], {}
        elif label == "multipart/form-data" and (body.startswith(b"--") or not _is_image(body)):
            images, options = self._from_form(body, content_type)
        elif _JSON_START.match(body) or (label.endswith("json") and not _is_image(body)):
            images, options = self._from_json(body)
        elif self._batch:
            raise InvalidRequestError(f"The body is neither multipart nor JSON. {_SEND_MANY}")
        else:
            return [Image(None, body)], {}
        if not images:
            raise InvalidRequestError(f"The request holds no image. {self._how_to_send}")
        if len(images) > 1 and not self._batch:
            raise InvalidRequestError(
                "This route takes one image. Send several to …/predict/batch."
            )
        return images, options

    def _from_form(self, body: bytes, content_type: str) -> _Contents:
        files, fields = list[uploads.Part](), list[uploads.Part]()

        def add(part: uploads.Part) -> None:
            if part.name in _FILE_FIELDS:
                files.append(part)
                self._check_count(len(files))
            elif part.name in Options._fields:
                fields.append(part)
                uploads.refuse_repeats((each.name for each in fields), "form")
            else:
                raise InvalidRequestError(
                    f"The form has an unknown field {quoted(part.name)}. {self._how_to_send}"
                )

        with uploads.FormReader(content_type, add) as form:
            form.feed(body)
        sent = [(part.filename or None, b"".join(part.pieces)) for part in files]
        # Such as `curl -F files=cat.jpg`: no file was sent, so there is no batch to answer.
        if sent and all(name is None and file_kind(content) == "text" for name, content in sent):
            raise ImageError(REFUSALS["text"])
        values = {part.name: b"".join(part.pieces)[:_OPTION_BYTES] for part in fields}
        options = {name: value.decode(errors="replace") for name, value in values.items()}
        return [Image(*each) for each in sent], options

    def _from_json(self, body: bytes) -> _Contents:
        # Millions of tiny values would take thirty times their size in memory once parsed.
        self._check_count((body.count(b",") - 64) // 16)
        document = uploads.read_json(body, self._how_to_send)
        given = {name: document.pop(name, None) for name in Options._fields}
        if fault := _unknown_key(document, ["images"] if self._batch else _IMAGE_KEYS):
            raise InvalidRequestError(f"{fault} {self._how_to_send}")
        entries = [document] if "image" in document else document.get("images", [])
        if not isinstance(entries, list):
            raise InvalidRequestError(f'"images" is not a list. {_SEND_MANY}')
        self._check_count(len(entries))
        options = {name: value for name, value in given.items() if value is not None}
        return [_from_json_entry(entry) for entry in entries], options

    def _check_count(self, images: int) -> None:
        if images > self._max_images:
            raise TooManyImagesError(
                f"The request holds more than the limit of {self._max_images} images. Split it, "
                "or raise the server's --max-batch-images."
            )


def _from_json_entry(entry: Any) -> Image:
    if not isinstance(entry, dict):
        return Image(None, uploads.from_base64(entry))
    name = entry.get("input", entry.get("id"))
    if name is not None and type(name) not in (str, int):
        return Image(None, ImageError('"input" must be text, such as a file name.'))
    fault = _unknown_key(entry, _IMAGE_KEYS)
    image = ImageError(fault) if fault else uploads.from_base64(entry.get("image"))
    return Image(None if name is None else str(name), image)


def _unknown_key(fields: dict[str, Any], known: Collection[str]) -> str | None:
    for name in fields:
        if name not in known:
            meant = closest(name, [*known, *Options._fields])
            hint = f" Did you mean {meant!r}?" if meant and meant != name else ""
            return f"The JSON field {quoted(name)} is not known here.{hint}"
    return None


def _is_image(body: bytes) -> bool:
    return file_kind(body) not in REFUSALS


async def _has_a_line(items: Sequence[Item]) -> bool:
    """False if the server failed every image. A stream's status waits until that is ruled out."""
    for item in items:
        if not isinstance(await item.outcome, ServiceError):
            return True
    return False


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
