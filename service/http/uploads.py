"""What a request holds: its query, its body, and the images in that.

`read_body` takes the bytes in, within limits on their size and time. `read_contents` then finds
the images in them, which are raw, multipart or JSON.
"""

import asyncio
import binascii
import codecs
import logging
import re
import zlib
from collections import Counter
from collections.abc import AsyncGenerator, Callable, Collection, Iterable, Iterator
from contextlib import aclosing, suppress
from typing import Any, NamedTuple, Self
from urllib.parse import parse_qsl, unquote

import orjson
from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from starlette.requests import Request
from starlette.types import Message

from ...models.base.errors import ImageError, quoted
from ...models.io.files import REFUSALS, file_kind
from ..base.errors import (
    BodyTooLargeError,
    ClientLeftError,
    InvalidRequestError,
    MalformedBodyError,
    ServiceError,
    ShuttingDownError,
    SlowUploadError,
    TooManyImagesError,
    UnsupportedEncodingError,
    closest,
)
from ..inference.capacity import Ticket
from ..inference.items import Options
from ..inference.scorer import Image

CUT_OFF = "laplace_serve.cut_off"  # in a disconnect message, where the drain ended the wait
_INFLATE_STEP = 2**18
_GZIP_OR_DEFLATE = 32 + zlib.MAX_WBITS

# A broken form is told to its client, who must not be able to fill the log.
logging.getLogger("python_multipart").setLevel(logging.ERROR)

GATEWAY_NAMES = {"resource", "mode"}  # close to ours, yet no typos
_QUERY_NAMES = (*Options._fields, "input", "model", "version")
_FILE_FIELDS = ("file", "files", "files[]")
_IMAGE_KEYS = ("image", "input", "id")
_SPARE_FIELDS = 64
_OPTION_BYTES = 1024  # More than any valid value has.
_JSON_START = re.compile(rb"(\xef\xbb\xbf)?\s{0,256}\{")
_URL_START = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]{0,20}://")
_DATA_URL_START = re.compile(r"data:[^,]{0,256};base64,", re.IGNORECASE)
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_PARAMETER = re.compile(r';\s*([\w*-]+)\s*=\s*(?:"((?:[^"\\]|\\.)*)"|([^;]*))')
# Older clients escape with a backslash, and browsers and curl with a percent sign.
_ESCAPE = re.compile(r'\\([\\"])|%(22|0A|0D)')
_HOW_TO_SEND_ONE = (
    'Send the image as the body, as the multipart field "file", or as JSON {"image": base64}.'
)
_HOW_TO_SEND_MANY = 'Send multipart fields named "files", or JSON {"images": [base64, …]}.'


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
    inflater = _inflater_for(request.headers.get("content-encoding", ""))
    now = asyncio.get_running_loop().time
    deadline = now() + seconds
    received = unpacked = 0
    more = True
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
            unpacked += len(piece)
            _check_size(unpacked, limit)
            yield piece
            await asyncio.sleep(0)  # A few kilobytes can unpack to many megabytes.
            if now() > deadline:
                raise _too_slow(seconds)
    if inflater is not None and not inflater.is_whole:
        raise MalformedBodyError("The compressed body is cut short. Send it again.")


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

    def __init__(self) -> None:
        self._stream = zlib.decompressobj(_GZIP_OR_DEFLATE)

    @property
    def is_whole(self) -> bool:
        return self._stream.eof

    def feed(self, packed: bytes) -> Iterator[bytes]:
        while True:
            if self._stream.eof and packed:
                self._stream = zlib.decompressobj(_GZIP_OR_DEFLATE)
            try:
                piece = self._stream.decompress(packed, _INFLATE_STEP)
            except zlib.error as error:
                raise MalformedBodyError(
                    f"The body does not unpack as its Content-Encoding says ({error}). "
                    "Send gzip, or deflate with its zlib header."
                ) from None
            packed = self._stream.unused_data if self._stream.eof else self._stream.unconsumed_tail
            if not (piece or packed):
                return
            yield piece


def _inflater_for(encoding: str) -> _Inflater | None:
    if encoding.lower() in ("", "identity"):
        return None
    if encoding.lower() in ("gzip", "x-gzip", "deflate"):
        return _Inflater()
    raise UnsupportedEncodingError(
        f"Content-Encoding {quoted(encoding)} is not supported. Use gzip, deflate or none."
    )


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


def read_query(query_string: bytes) -> dict[str, str]:
    """None of its parameters is ever passed over in silence."""
    if not query_string:
        return {}
    pairs = parse_qsl(query_string.decode(errors="replace"), keep_blank_values=True)
    _refuse_repeats(name for name, _ in pairs if name in _QUERY_NAMES)
    for name in ("model", "version"):
        if (name, "") in pairs:  # An unset variable must not quietly choose another model.
            raise InvalidRequestError(f"{name} is empty. Give one, or leave the parameter out.")
    query = {name: value for name, value in pairs if value}
    # Gateways add parameters of their own, so only what looks like a typo is refused.
    for name in query.keys() - _QUERY_NAMES - GATEWAY_NAMES:
        meant = "model" if closest(name, ["model_name"]) else closest(name, _QUERY_NAMES)
        if meant:
            raise InvalidRequestError(
                f"There is no query parameter {quoted(name)}. Did you mean {meant!r}?"
            )
    return query


async def each_parameter_once(request: Request) -> None:
    """A dependency, for routes whose query FastAPI reads: it would take the last."""
    _refuse_repeats(name for name, _ in request.query_params.multi_items())


def model_name(query: dict[str, str], in_path: str | None) -> str | None:
    name = query.get("model", in_path)
    if in_path not in (None, name):
        raise InvalidRequestError(
            f"The path names the model {quoted(in_path)}, and the query {quoted(name)}. Give one."
        )
    return name


def _refuse_repeats(names: Iterable[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise InvalidRequestError(
                f"The query has {quoted(name)} {count} times. Give it once, and make a request "
                "for each value."
            )


class Contents(NamedTuple):
    images: list[Image]
    options: dict[str, Any]


def read_contents(body: bytes, content_type: str, *, batch: bool, max_images: int) -> Contents:
    """One image, or for a batch from one to `max_images`."""
    # The bytes count for more than their label: curl calls every body a form.
    media_type = content_type.partition(";")[0].strip().lower()
    if not body:
        contents = Contents([], {})
    elif media_type == "multipart/form-data" and (body.startswith(b"--") or not _is_image(body)):
        contents = _from_multipart(body, content_type, batch, max_images)
    elif _JSON_START.match(body) or (media_type.endswith("json") and not _is_image(body)):
        contents = _from_json(body, batch, max_images)
    elif batch:
        raise InvalidRequestError(f"The body is neither multipart nor JSON. {_HOW_TO_SEND_MANY}")
    else:
        contents = Contents([Image(None, body)], {})

    if not contents.images:
        raise InvalidRequestError(f"The request holds no image. {_how_to_send(batch)}")
    if len(contents.images) > 1 and not batch:
        raise InvalidRequestError("This route takes one image. Send several to …/predict/batch.")
    return contents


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


def _from_multipart(body: bytes, content_type: str, batch: bool, max_images: int) -> Contents:
    files: list[Part] = []
    fields: list[Part] = []

    def add(part: Part) -> None:
        if part.name not in (*_FILE_FIELDS, *Options._fields):
            raise InvalidRequestError(
                f"The form has an unknown field {quoted(part.name)}. {_how_to_send(batch)}"
            )
        (files if part.name in _FILE_FIELDS else fields).append(part)
        if len(files) > max_images or len(fields) > _SPARE_FIELDS:
            raise _too_many(max_images)

    with FormReader(content_type, add) as form:
        form.feed(body)
    uploads = [(part.filename or None, b"".join(part.pieces)) for part in files]
    options = {
        part.name: b"".join(part.pieces)[:_OPTION_BYTES].decode(errors="replace") for part in fields
    }
    # Such as `curl -F files=cat.jpg`: no file was sent, so there is no batch to answer.
    if uploads and all(name is None and file_kind(image) == "text" for name, image in uploads):
        raise ImageError(REFUSALS["text"])
    return Contents([Image(*each) for each in uploads], options)


def _from_json(body: bytes, batch: bool, max_images: int) -> Contents:
    # Millions of tiny values would take thirty times their size in memory once parsed.
    if body.count(b",") > 16 * max_images + _SPARE_FIELDS:
        raise _too_many(max_images)
    try:
        document = orjson.loads(body.removeprefix(codecs.BOM_UTF8))
    except orjson.JSONDecodeError as error:
        raise MalformedBodyError(f"The body is not valid JSON: {error}.") from None
    if not isinstance(document, dict):
        raise InvalidRequestError(f"The JSON body is not an object. {_how_to_send(batch)}")

    given = {name: document.pop(name, None) for name in Options._fields}
    options = {name: value for name, value in given.items() if value is not None}
    if fault := _unknown_key(document, ["images"] if batch else _IMAGE_KEYS):
        raise InvalidRequestError(f"{fault} {_how_to_send(batch)}")
    if not batch:
        return Contents([_from_json_entry(document)] if "image" in document else [], options)
    entries = document.get("images", [])
    if not isinstance(entries, list):
        raise InvalidRequestError(f'"images" is not a list. {_HOW_TO_SEND_MANY}')
    if len(entries) > max_images:
        raise _too_many(max_images)
    return Contents([_from_json_entry(entry) for entry in entries], options)


def _from_json_entry(entry: Any) -> Image:
    if not isinstance(entry, dict):
        return Image(None, from_base64(entry))
    name = entry.get("input", entry.get("id"))
    if name is not None and type(name) not in (str, int):
        return Image(None, ImageError('"input" must be text, such as a file name.'))
    fault = _unknown_key(entry, _IMAGE_KEYS)
    image = ImageError(fault) if fault else from_base64(entry.get("image"))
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


def _how_to_send(batch: bool) -> str:
    return _HOW_TO_SEND_MANY if batch else _HOW_TO_SEND_ONE


def _too_many(max_images: int) -> TooManyImagesError:
    return TooManyImagesError(
        f"The request holds more than the limit of {max_images} images. Split it, "
        "or raise the server's --max-batch-images."
    )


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
            raise _broken_form() from None

    def feed(self, block: bytes) -> None:
        try:
            self._parser.write(block)
        except FormParserError:
            raise _broken_form() from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        del self._parser  # Its callbacks close a cycle that would keep the upload in memory.
        if error is None and not self._is_whole:
            raise _broken_form()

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
        name.lower(): _ESCAPE.sub(_unescape, in_quotes) or bare.strip()
        for name, in_quotes, bare in _PARAMETER.findall(header)
    }


def _unescape(escape: re.Match[str]) -> str:
    return escape[1] or chr(int(escape[2], 16))


def _filename(parameters: dict[str, str]) -> str | None:
    extended = parameters.get("filename*", "")
    if extended.lower().startswith("utf-8'"):
        return unquote(extended.split("'", 2)[-1])
    return parameters.get("filename")


def _broken_form() -> MalformedBodyError:
    return MalformedBodyError(
        "The multipart body is cut short, or does not use the boundary in its Content-Type."
    )
