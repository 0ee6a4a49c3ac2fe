"""What a request holds: its body, within limits on size and time; its query; JSON; a form."""

import asyncio
import binascii
import codecs
import logging
import re
import zlib
from collections import Counter
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator
from contextlib import aclosing, suppress
from typing import Any, NamedTuple, Self, TypeVar
from urllib.parse import parse_qsl, unquote

import orjson
from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from starlette.requests import Request
from starlette.types import Message

from ...models.base.errors import ImageError, quoted
from ..base.errors import (
    BodyTooLargeError,
    ClientLeftError,
    InvalidRequestError,
    MalformedBodyError,
    ServiceError,
    ShuttingDownError,
    SlowUploadError,
    UnsupportedEncodingError,
    closest,
)
from ..inference.items import Options
from ..inference.scorer import Ticket

CUT_OFF = "laplace_serve.cut_off"  # in a disconnect message, where the drain ended the wait
GATEWAY_NAMES = {"resource", "mode"}  # close to ours, yet no typos
# Up to here, parsing on the event loop is quicker than handing the body to a thread.
_INLINE_BYTES = 2**20
_INFLATE_STEP = 2**18
_GZIP_OR_DEFLATE = 32 + zlib.MAX_WBITS
_QUERY_NAMES = (*Options._fields, "input", "model", "version")
_MOST_PARAMETERS = 100  # Each is compared with our names, on the event loop.
_NOT_FINITE = re.compile(r"-?(NaN|Infinity)")
_URL_START = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]{0,20}://")
_DATA_URL_START = re.compile(r"data:[^,]{0,256};base64,", re.IGNORECASE)
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_PARAMETER = re.compile(r';\s*([\w*-]+)\s*=\s*(?:"((?:[^"\\]|\\.)*)"|([^;]*))')
# Older clients escape with a backslash, and browsers and curl with a percent sign.
_ESCAPE = re.compile(r'\\([\\"])|%(22|0A|0D)')
_BROKEN_FORM = "The multipart body is cut short, or does not use the boundary in its Content-Type."
_T = TypeVar("_T")

# A broken form is told to its client, who must not be able to fill the log.
logging.getLogger("python_multipart").setLevel(logging.ERROR)


async def read_body(request: Request, ticket: Ticket, limit: int, seconds: float) -> bytes:
    """The whole body, unpacked, and charged to the ticket."""
    # Checked but not reserved, or a client could fill the queue by promising bodies.
    ticket.admission.check(size=_declared_size(request, limit))
    pieces = []
    async with aclosing(stream_body(request, limit, seconds)) as stream:
        async for piece in stream:
            ticket.take(size=len(piece))
            pieces.append(piece)
    return b"".join(pieces)


async def stream_body(request: Request, limit: int, seconds: float) -> AsyncGenerator[bytes, None]:
    """The body in pieces. `limit` holds both for the bytes as sent and for the unpacked ones."""
    _declared_size(request, limit)
    encoding = request.headers.get("content-encoding", "").lower()
    inflater = None if encoding in ("", "identity") else _Inflater(encoding, limit)
    now = asyncio.get_running_loop().time
    deadline, received, more = now() + seconds, 0, True
    while more:
        try:
            async with asyncio.timeout_at(deadline):
                message = await request.receive()
        except TimeoutError:
            raise _too_slow(seconds) from None
        if message["type"] == "http.disconnect":
            raise _disconnect_error(message)
        chunk, more = message.get("body", b""), message.get("more_body", False)
        received += len(chunk)
        _check_size(received, limit)
        if inflater is None:
            yield chunk
            continue
        for piece in inflater.feed(chunk):
            yield piece
            await asyncio.sleep(0)  # A few kilobytes can unpack to many megabytes.
            if now() > deadline:
                raise _too_slow(seconds)
    if inflater is not None and not inflater.stream.eof:
        raise MalformedBodyError("The compressed body is cut short. Send it again.")


async def run_parser(size: int, parse: Callable[..., _T], *arguments: Any) -> _T:
    """On a thread, if a body of that size would hold the event loop up."""
    return await asyncio.to_thread(parse, *arguments) if size > _INLINE_BYTES else parse(*arguments)


async def wait_for_disconnect(request: Request) -> ServiceError:
    """Once the body is read: waits until the client leaves or the drain ends."""
    while (message := await request.receive())["type"] != "http.disconnect":
        pass
    return _disconnect_error(message)


async def until_client_leaves(request: Request) -> None:
    """Outlasts the drain, since what is in the engine at its end still gets its answer."""
    if isinstance(await wait_for_disconnect(request), ShuttingDownError):
        await asyncio.Future()


def _disconnect_error(message: Message) -> ServiceError:
    return ShuttingDownError() if CUT_OFF in message else ClientLeftError()


class _Inflater:
    """gzip of one or more members, or deflate."""

    def __init__(self, encoding: str, limit: int) -> None:
        if encoding not in ("gzip", "x-gzip", "deflate"):
            raise UnsupportedEncodingError(
                f"Content-Encoding {quoted(encoding)} is not supported. Use gzip, deflate or none."
            )
        self.stream = zlib.decompressobj(_GZIP_OR_DEFLATE)
        self._size, self._limit = 0, limit

    def feed(self, packed: bytes) -> Iterator[bytes]:
        while True:
            if self.stream.eof and packed:
                self.stream = zlib.decompressobj(_GZIP_OR_DEFLATE)
            try:
                piece = self.stream.decompress(packed, _INFLATE_STEP)
            except zlib.error as error:
                raise MalformedBodyError(
                    f"The body does not unpack as its Content-Encoding says ({error}). "
                    "Send gzip, or deflate with its zlib header."
                ) from None
            packed = self.stream.unused_data if self.stream.eof else self.stream.unconsumed_tail
            if not (piece or packed):
                return
            self._size += len(piece)
            _check_size(self._size, self._limit)
            yield piece


def _declared_size(request: Request, limit: int) -> int:
    size = int(request.headers.get("content-length", 0))  # The HTTP parser has checked its form.
    _check_size(size, limit)
    return size


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise BodyTooLargeError(
            f"The body is over the limit of {limit} bytes. Send fewer or smaller images, "
            "or raise the server's --max-body-bytes."
        )


def _too_slow(seconds: float) -> SlowUploadError:
    return SlowUploadError(
        f"The body did not arrive within {seconds:g} s. Send less in one request."
    )


def read_query(query_string: bytes, model_in_path: str | None = None) -> dict[str, str]:
    """Its parameters, with the path's model as `model`. None is ever passed over in silence."""
    query = {"model": model_in_path} if model_in_path else {}
    if not query_string:
        return query
    pairs = parse_qsl(query_string.decode(errors="replace"), keep_blank_values=True)
    if len(pairs) > _MOST_PARAMETERS:
        raise InvalidRequestError(f"The query has over {_MOST_PARAMETERS} parameters. Send fewer.")
    refuse_repeats((name for name, _ in pairs if name in _QUERY_NAMES), "query")
    for name, value in pairs:
        if not value:
            if name in ("model", "version"):  # An unset variable must not choose another model.
                raise InvalidRequestError(f"{name} is empty. Give one, or leave the parameter out.")
        elif name not in _QUERY_NAMES:
            # Gateways add parameters of their own, so only what looks like a typo is refused.
            meant = "model" if closest(name, ["model_name"]) else closest(name, _QUERY_NAMES)
            if meant and name not in GATEWAY_NAMES:
                raise InvalidRequestError(
                    f"There is no query parameter {quoted(name)}. Did you mean {meant!r}?"
                )
        elif query.setdefault(name, value) != value:
            raise InvalidRequestError(
                f"The path names the model {quoted(model_in_path)}, and the query {quoted(value)}. "
                "Give one."
            )
    return query


async def each_parameter_once(request: Request) -> None:
    """A dependency, for routes whose query FastAPI reads: it would take the last."""
    refuse_repeats((name for name, _ in request.query_params.multi_items()), "query")


def refuse_repeats(names: Iterable[str], where: str) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise InvalidRequestError(
                f"The {where} has {quoted(name)} {count} times. Give it once, and make a request "
                "for each value."
            )


def read_json(text: bytes, how_to_send: str) -> dict[str, Any]:
    """The body's object. `how_to_send` is the remedy, for a body that holds none."""
    try:
        document = orjson.loads(text.removeprefix(codecs.BOM_UTF8))
    except orjson.JSONDecodeError as error:
        # Python's own encoder writes these words, though JSON does not have them.
        if _NOT_FINITE.match(error.doc, error.pos):
            raise InvalidRequestError(
                "The JSON holds NaN or infinity. Check the client's numbers and its preprocessing."
            ) from None
        raise MalformedBodyError(f"The body is not valid JSON: {error}. {how_to_send}") from None
    if not isinstance(document, dict):
        raise InvalidRequestError(f"The JSON body is not an object. {how_to_send}")
    return document


def from_base64(text: Any) -> bytes | ImageError:
    if not isinstance(text, str):
        return ImageError("An image in JSON must be text: the file's bytes in base64.")
    if _URL_START.match(text):
        return ImageError("The server fetches no URL. Send the file's bytes in base64.")
    if prefix := _DATA_URL_START.match(text):
        text = text[prefix.end() :]
    with suppress(ValueError):
        return binascii.a2b_base64(text, strict_mode=True)
    # Encoders also break lines, leave the padding out, or use the URL-safe alphabet.
    with suppress(ValueError):
        plain = text.encode("ascii").translate(_FROM_URL_SAFE, b" \t\r\n")
        return binascii.a2b_base64(plain + b"=" * (-len(plain) % 4), strict_mode=True)
    return ImageError("The image is not valid base64. Encode the file's bytes, not its path.")


class Part(NamedTuple):
    name: str
    filename: str | None
    pieces: list[bytes]  # of its content, added as they arrive


class FormReader:
    """multipart/form-data, parsed as it arrives.

    Starlette's own reader spools large files to disk through a thread, with no limit on their size.
    """

    def __init__(self, content_type: str, on_part: Callable[[Part], None]) -> None:
        """`on_part` gets each part, and may refuse it."""
        if not (boundary := _parameters(content_type).get("boundary")):
            raise MalformedBodyError(
                "The multipart body has no boundary. Let the HTTP client set Content-Type itself."
            )
        self._on_part = on_part
        self._headers = bytearray()
        self._pieces: list[bytes] = []
        self._is_whole = False
        try:
            self._parser = MultipartParser(
                boundary.encode("latin-1", errors="replace"),
                {
                    "on_header_field": self._add_to_headers,
                    "on_header_value": self._add_to_headers,
                    "on_header_end": lambda: self._headers.extend(b"\n"),
                    "on_headers_finished": self._begin_part,
                    "on_part_data": lambda data, start, end: self._pieces.append(data[start:end]),
                    "on_end": self._end,
                },
            )
        except FormParserError:
            raise MalformedBodyError(_BROKEN_FORM) from None

    def feed(self, block: bytes) -> None:
        try:
            self._parser.write(block)
        except FormParserError:
            raise MalformedBodyError(_BROKEN_FORM) from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        del self._parser  # Its callbacks close a cycle that would keep the upload in memory.
        if error is None and not self._is_whole:
            raise MalformedBodyError(_BROKEN_FORM)

    def _add_to_headers(self, data: bytes, start: int, end: int) -> None:
        self._headers += data[start:end]

    def _begin_part(self) -> None:
        lines = self._headers.decode(errors="replace").split("\n")
        found = (line for line in lines if line.lower().startswith("content-disposition"))
        parameters = _parameters(next(found, ""))
        self._headers.clear()
        self._pieces = []
        self._on_part(Part(parameters.get("name", ""), _filename(parameters), self._pieces))

    def _end(self) -> None:
        self._is_whole = True


def _parameters(header: str) -> dict[str, str]:
    """By hand: python-multipart cuts the folders off a Windows path and knows no `filename*`, and
    the standard library's `email` takes quadratic time (180 ms for a header of 16 kB).
    """
    return {
        name.lower(): _ESCAPE.sub(lambda found: found[1] or unquote(found[0]), text) or bare.strip()
        for name, text, bare in _PARAMETER.findall(header)
    }


def _filename(parameters: dict[str, str]) -> str | None:
    extended = parameters.get("filename*", "")
    if extended.lower().startswith("utf-8'"):
        return unquote(extended.split("'", 2)[-1])
    return parameters.get("filename")
