"""From a port to the ASGI application: listening sockets, and Uvicorn with gRPC beside it."""

import asyncio
import errno
import gc
import math
import re
import socket
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, Literal, cast

import uvicorn
from httptools import HttpParserError, HttpParserUpgrade, HttpRequestParser
from starlette.types import ASGIApp
from uvicorn.protocols.http.auto import AutoHTTPProtocol

from ...models.base.errors import SettingsError, require
from ..base.settings import Settings

_BACKLOG = 2048
# After the drain: time for the batches in the engine to end and the last replies to leave.
LAST_REPLY_SECONDS = 3
_MAX_HEAD_BYTES = 2**16
_UPGRADE_HEADER = re.compile(rb"\r\nupgrade:[^\r]*", re.IGNORECASE)
_REPLY_HEAD = re.compile(rb"HTTP/1.1 [2-5]")
_HEAD_TOO_LARGE = (
    b"HTTP/1.1 400 Bad Request\r\ncontent-type: text/plain\r\nconnection: close\r\n\r\n"
    b"The request's headers are too large."
)


def listen(host: str, port: int, option: str = "--port") -> socket.socket:
    host = host.strip("[]")
    try:
        listener = socket.create_server(
            (host, port),
            family=socket.AF_INET6 if ":" in host else socket.AF_INET,
            dualstack_ipv6=host == "::" and socket.has_dualstack_ipv6(),
            backlog=_BACKLOG,
        )
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise SettingsError(
                f"Port {port} on {host} is in use. Stop what runs there, or give another {option}."
            ) from None
        raise SettingsError(
            f"Cannot listen on {host}, port {port}: {error.strerror}. Check --host and {option}."
        ) from None
    listener.setblocking(False)
    # Connections inherit this. Without it, a reply's body can wait 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    if host in ("0.0.0.0", "::"):
        host = "localhost"
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class GrpcPort:
    """Holds the port while the models load, since grpcio takes no socket of ours."""

    def __init__(self, host: str, port: int) -> None:
        require("grpc", extra="grpc", purpose="--grpc-port")
        self._socket = listen(host, port, "--grpc-port")
        host, port = self._socket.getsockname()[:2]
        self.address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"

    def close(self) -> None:
        self._socket.close()

    def share(self) -> str:
        """Let front ends listen on the address. A second server, started as this one was, fails."""
        family, address = self._socket.family, self._socket.getsockname()
        self._socket.close()
        self._socket = holder = socket.socket(family)
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # past an earlier run's closes
        holder.bind(address)
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)
        return self.address


def tune_garbage_collector() -> None:
    """For each process that takes requests. What exists by now is never collected."""
    gc.collect()
    gc.freeze()  # Full collections need not walk all that was imported.
    gc.set_threshold(10_000)  # At the usual 700, the requests in flight alone set it off.


class HttpServer(uvicorn.Server):
    """What a server of one process and a front end have in common."""

    def __init__(self, app: ASGIApp, settings: Settings, lifespan: Literal["on", "off"]) -> None:
        self.settings, self._app, self._grpc = settings, app, None
        self.shutdown_seconds = math.ceil(settings.drain_timeout) + LAST_REPLY_SECONDS
        config = uvicorn.Config(
            app,
            interface="asgi3",
            lifespan=lifespan,
            http=_Connection,
            ws="none",
            backlog=_BACKLOG,
            log_config=None,
            access_log=False,
            server_header=False,
            timeout_keep_alive=math.ceil(settings.idle_timeout),
            timeout_graceful_shutdown=self.shutdown_seconds,
        )
        super().__init__(config)

    def take(self, connection: socket.socket, on_lost: Callable[[], None] = lambda: None) -> None:
        """Serve a connection that Uvicorn has not accepted itself."""
        protocol = _Connection(self.config, on_lost, server_state=self.server_state, app_state={})
        self._wait_for(
            asyncio.get_running_loop().connect_accepted_socket(lambda: protocol, connection)
        )

    def accept_waiting(self, listener: socket.socket) -> None:
        """libuv accepts one for each turn of the loop, and under overload the turns are long.

        New clients, and so every probe, would wait in the kernel for seconds before their answer.
        """
        with suppress(OSError):  # There are no more, or no file descriptors for them.
            for _ in range(_BACKLOG):
                self.take(listener.accept()[0])

    async def start_grpc(self, address: str, *, shared_by: int | None) -> None:
        from ..api.grpc_server import GrpcServer

        self._grpc = GrpcServer(self._app, self.settings, shared_by=shared_by)
        await self._grpc.start(address)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if self._grpc:
            self._wait_for(self._grpc.stop(self.settings.drain_timeout + LAST_REPLY_SECONDS - 1))
        await super().shutdown(sockets)
        if self._grpc:
            await self._grpc.stop(0)  # After a second Ctrl-C, Uvicorn has not waited.

    def _wait_for(self, work: Coroutine[Any, Any, Any]) -> None:
        """Start it as a task that Uvicorn's shutdown waits for, as for its own requests."""
        self.server_state.tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self.server_state.tasks.discard)


class _Connection(asyncio.Protocol):
    """Stands between a socket and Uvicorn's protocol, to which it is the transport.

    It calls only the methods of `asyncio.Protocol` on that, and mends these faults of it:

    - It takes headers of any size.
    - Any byte stops its idle timer, so a client can hold a socket for ever.
    - It loses the body of a request that offers HTTP/2, as Java's HttpClient does.
    - It obeys `Connection: close` during the upload, so urllib sees a reset and not our refusal.
    - It sends a reply's headers and body apart, which wakes the client twice.
    """

    def __init__(
        self, config: uvicorn.Config, on_lost: Callable[[], None] = lambda: None, **arguments: Any
    ) -> None:
        self._on_lost = on_lost
        self._uvicorn: asyncio.Protocol | None = cast(Any, AutoHTTPProtocol)(config, **arguments)
        self._loop, self._idle_seconds = asyncio.get_running_loop(), config.timeout_keep_alive
        self._parser = HttpRequestParser(self)
        self._timer: asyncio.TimerHandle | None = None
        self._partial_head = self._unsent = b""
        self._replies_owed = 0
        self._in_body = self._forwards = False  # the latter: whether this data goes on to Uvicorn

    # The protocol, called by the event loop.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._start_timer()
        if self._uvicorn:
            self._uvicorn.connection_made(cast(asyncio.Transport, self))

    def data_received(self, data: bytes) -> None:
        self._forwards = self._in_body
        whole, self._partial_head = self._partial_head + data, b""
        try:
            self._parser.feed_data(data)
        except HttpParserUpgrade as upgrade:
            self._decline_upgrade(whole, len(whole) - len(data) + upgrade.args[0])
            return
        except HttpParserError:  # Uvicorn finds the same fault, and answers it.
            self._forwards, self._in_body = True, False
        if not self._replies_owed:
            self._start_timer()
        if self._uvicorn is None:
            if not self._in_body:
                self._transport.close()
        elif self._forwards:
            self._uvicorn.data_received(whole)
        elif len(whole) <= _MAX_HEAD_BYTES:
            self._partial_head = whole
        else:
            self._transport.write(_HEAD_TOO_LARGE)
            self._transport.close()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timer()
        del self._parser  # Its callbacks close a cycle.
        self._leave_uvicorn(exc)
        self._on_lost()

    def pause_writing(self) -> None:
        if self._uvicorn:
            self._uvicorn.pause_writing()

    def resume_writing(self) -> None:
        if self._uvicorn:
            self._uvicorn.resume_writing()

    # Called by the parser.

    def on_headers_complete(self) -> None:
        self._replies_owed += 1
        self._in_body = self._forwards = True
        self._stop_timer()

    def on_message_complete(self) -> None:
        self._in_body = False

    # The transport, called by Uvicorn.

    def write(self, data: bytes) -> None:
        if self._timer:  # A client that is taking a long reply is not idle.
            self._stop_timer()
            self._start_timer()
        self._unsent += data
        if _REPLY_HEAD.match(data) and self._replies_owed:
            self._replies_owed -= 1
            self._loop.call_soon(self._flush)  # in case no body follows at once
        else:
            self._flush()

    def close(self) -> None:
        self._flush()
        if self._transport.is_closing():
            return
        self._start_timer()  # for a client that never reads, or never ends its upload
        if self._in_body:
            # Unread bytes would turn the close into a reset, which can overtake the reply.
            self._transport.write_eof()
            self._transport.resume_reading()
            self._loop.call_soon(self._leave_uvicorn, None)
        else:
            self._transport.close()

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("_", "on_")):  # The parser asks which callbacks there are.
            raise AttributeError(name)
        return getattr(self._transport, name)

    def _decline_upgrade(self, data: bytes, head_length: int) -> None:
        head, count = _UPGRADE_HEADER.subn(b"", data[:head_length])
        self._parser = HttpRequestParser(self)
        if count:
            self.data_received(head + data[head_length:])
        else:  # CONNECT
            self._transport.close()

    def _flush(self) -> None:
        data, self._unsent = self._unsent, b""
        if data and self._uvicorn and not self._transport.is_closing():
            self._transport.write(data)

    def _leave_uvicorn(self, exc: Exception | None) -> None:
        protocol, self._uvicorn = self._uvicorn, None
        if protocol:
            protocol.connection_lost(exc)

    def _start_timer(self) -> None:
        self._timer = self._timer or self._loop.call_later(
            self._idle_seconds, self._transport.abort
        )

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
