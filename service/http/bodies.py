"""Request bodies, read within limits on their size and time."""

import asyncio
import zlib
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing

from starlette.requests import Request
from starlette.types import Message

from ...models.base.errors import quoted
from ..base.errors import (
    BodyTooLargeError,
    ClientLeftError,
    MalformedBodyError,
    ServiceError,
    ShuttingDownError,
    SlowUploadError,
    UnsupportedEncodingError,
)
from ..inference.capacity import Ticket

CUT_OFF = "laplace_serve.cut_off"  # in the disconnect message of one who has outlasted the drain
_INFLATE_STEP = 2**18
_GZIP_OR_DEFLATE = 32 + zlib.MAX_WBITS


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
