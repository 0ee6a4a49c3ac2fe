"""Request bodies, read within limits on their size and time.

The end of a server's life, in which clients are moved to another replica.
"""

import asyncio
import zlib
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from functools import partial

from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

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
from .responses import error_response

CUT_OFF = "laplace_serve.cut_off"  # in the disconnect message of one who has outlasted the drain


@dataclass
class Drain:
    has_begun: bool = False  # Requests are still answered, but /readyz fails.
    has_ended: bool = False
    _waits: set[asyncio.Timeout] = field(default_factory=set)

    def end(self) -> None:
        """Wake the requests that wait for their client, to be turned away."""
        self.has_ended = True
        while self._waits:
            self._waits.pop().reschedule(0)

    async def receive(self, receive: Receive) -> Message:
        if not self.has_ended:
            with suppress(TimeoutError):
                async with asyncio.timeout(None) as wait:
                    self._waits.add(wait)
                    try:
                        return await receive()
                    finally:
                        self._waits.discard(wait)
        return {"type": "http.disconnect", CUT_OFF: True}


@dataclass
class DrainMiddleware:
    app: ASGIApp
    drain: Drain

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        has_replied = False

        async def send_reply(message: Message) -> None:
            nonlocal has_replied
            if message["type"] == "http.response.start":
                has_replied = True
                if self.drain.has_begun:
                    message["headers"] = [*message["headers"], (b"connection", b"close")]
            await send(message)

        # Uploads only: a download may use the seconds that are left for the last replies.
        upload = partial(self.drain.receive, receive) if scope["method"] == "POST" else receive
        try:
            return await self.app(scope, upload, send_reply)
        except asyncio.CancelledError:  # Uvicorn's last resort, which it would answer with 500.
            if not self.drain.has_begun:
                raise
            if not has_replied:
                await error_response(scope, ShuttingDownError())(scope, receive, send_reply)


_INFLATE_STEP = 2**18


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


async def interruption(request: Request) -> ServiceError:
    """Once the body is read: waits until the client leaves or the drain ends."""
    while (message := await request.receive())["type"] != "http.disconnect":
        pass
    return _disconnect_error(message)


async def until_client_leaves(request: Request) -> None:
    """Outlasts the drain, since what is in the engine at its end still gets its answer."""
    if isinstance(await interruption(request), ShuttingDownError):
        await asyncio.Future()


def _disconnect_error(message: Message) -> ServiceError:
    return ShuttingDownError() if CUT_OFF in message else ClientLeftError()


class _Inflater:
    """gzip of one or more members, and deflate with or without the zlib wrapper."""

    def __init__(self) -> None:
        self._stream = None
        self._pending = b""

    @property
    def is_whole(self) -> bool:
        return self._stream is not None and self._stream.eof

    def feed(self, chunk: bytes) -> Iterator[bytes]:
        self._pending += chunk
        while True:
            if self._stream is None or self._stream.eof:
                if len(self._pending) < 2:
                    return
                self._stream = zlib.decompressobj(_window_bits(self._pending))
            try:
                piece = self._stream.decompress(self._pending, _INFLATE_STEP)
            except zlib.error as error:
                raise MalformedBodyError(
                    f"The body does not unpack as its Content-Encoding says ({error})."
                ) from None
            ended = self._stream.eof
            self._pending = self._stream.unused_data if ended else self._stream.unconsumed_tail
            if not (piece or self._pending):
                return
            yield piece


def _window_bits(start: bytes) -> int:
    if start.startswith(b"\x1f\x8b"):
        return 16 + zlib.MAX_WBITS
    has_zlib_header = start[0] & 0x0F == 8 and int.from_bytes(start[:2]) % 31 == 0
    return zlib.MAX_WBITS if has_zlib_header else -zlib.MAX_WBITS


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
