"""What a connection does outside a request, where the application cannot see it."""

import asyncio
from typing import Any, cast

from httptools import HttpParserError, HttpParserUpgrade, HttpRequestParser
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from .bodies import CUT_OFF
from .waiting import CLOSED

_MAX_HEADER_BYTES = 2**16


class Connection(HttpToolsProtocol):
    """Mends these faults of Uvicorn's own protocol.

    - It takes headers of any size.
    - Any byte stops its idle timer, so a client can hold a socket for ever.
    - It loses the body of a request that offers HTTP/2, as Java's HttpClient does.
    - It obeys `Connection: close` during the upload, so urllib sees a reset and not our refusal.
    - It sends a reply's headers and body apart, which costs a second system call and packet.
    """

    _header_bytes: int | None = None  # None except while headers are arriving
    _close_after_body = False

    def connection_made(self, transport: asyncio.Transport) -> None:
        super().connection_made(transport)
        self._closed = self.loop.create_future()
        self.timeout_keep_alive_task = self.loop.call_later(
            self.timeout_keep_alive, self.timeout_keep_alive_handler
        )

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._closed.set_result(None)

    def cut_off(self) -> None:
        """At the end of the drain: wake a request that waits for its body, to be turned away."""
        if self.cycle is not None:
            cast(dict, self.cycle.scope)[CUT_OFF] = True
            self.cycle.message_event.set()

    def timeout_keep_alive_handler(self) -> None:
        if self.cycle is None or self.cycle.response_complete:
            self.transport.abort()

    def data_received(self, data: bytes) -> None:
        try:
            self._parse(data)
        except (HttpParserError, HttpParserUpgrade):
            self.send_400_response("The request is not valid HTTP/1.1.")
            return
        if self._header_bytes is not None:
            # Not all at once: most of this data may be the body of an earlier request.
            self._header_bytes += min(len(data), _MAX_HEADER_BYTES // 2)
            if self._header_bytes > _MAX_HEADER_BYTES:
                self.send_400_response("The request's headers are too large.")

    def on_message_begin(self) -> None:
        self._header_bytes = 0
        super().on_message_begin()
        cast(dict, self.scope)[CLOSED] = self._closed

    def on_headers_complete(self) -> None:
        self._header_bytes = None
        if not self.parser.should_upgrade():
            super().on_headers_complete()
            self._close_after_body, self.cycle.keep_alive = not self.cycle.keep_alive, True
            if self.cycle.scope["method"] == "POST":
                self.cycle.transport = cast(asyncio.Transport, _OneWrite(self.transport))

    def on_message_complete(self) -> None:
        if self.parser.should_upgrade():
            return
        super().on_message_complete()
        if not self.pipeline:
            self.flow.resume_reading()  # Else a client that leaves after a large body goes unseen.
        if self._close_after_body:
            self.shutdown()  # now if the reply has been sent, and otherwise after it

    def _parse(self, data: bytes) -> None:
        try:
            self.parser.feed_data(data)
        except HttpParserUpgrade as upgrade:
            # Read the request once more, as if it had made no offer.
            lines = [b"%b %b HTTP/1.1" % (self.parser.get_method(), self.url)]
            lines += [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
            self.parser = HttpRequestParser(self)
            self.parser.feed_data(b"\r\n".join([*lines, b"", data[upgrade.args[0] :]]))


class _OneWrite:
    """A transport that holds the headers of a reply of known length, until its body follows."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._head: bytes | None = None  # empty once the reply has begun

    def write(self, data: bytes) -> None:
        if self._head is None and b"\r\ncontent-length: " in data:
            self._head = data
        else:
            self._transport.write(self._head + data if self._head else data)
            self._head = b""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)
