"""The gRPC server. Only this module needs grpcio.

It hands each call to the ASGI application, as the POST that it is on the wire. So keys, limits,
metrics, the log and the drain are those of HTTP. `grpc_routes.py` answers it there.
"""

import asyncio
import logging
from collections.abc import Awaitable
from contextlib import suppress
from functools import partial
from typing import Any
from urllib.parse import unquote

import grpc
import orjson
from grpc import StatusCode
from starlette.types import ASGIApp, Message, Scope

from ...models.base.errors import SettingsError
from ..base.errors import OverloadedError, ShuttingDownError, internal_error
from ..base.settings import Settings
from ..http.middleware import IS_GRPC
from .grpc_routes import INFER, METHODS, WATCH

logger = logging.getLogger(__name__)

_CODES = {
    400: StatusCode.INVALID_ARGUMENT,
    401: StatusCode.UNAUTHENTICATED,
    404: StatusCode.NOT_FOUND,
    408: StatusCode.DEADLINE_EXCEEDED,
    413: StatusCode.INVALID_ARGUMENT,  # Clients retry RESOURCE_EXHAUSTED, which cannot help here.
    422: StatusCode.INVALID_ARGUMENT,
    429: StatusCode.RESOURCE_EXHAUSTED,
    499: StatusCode.CANCELLED,
    503: StatusCode.UNAVAILABLE,
    504: StatusCode.DEADLINE_EXCEEDED,
}
_REPLY_HEADERS = (b"x-request-id", b"retry-after")
_LARGEST_OPTION = 2**31 - 1
_UNREAD_BYTES = 2**16  # what a client may send of a message that is not being read
_MOST_WAITING = 1024
_POLLS = 4


class GrpcServer:
    def __init__(self, app: ASGIApp, settings: Settings, *, shared_by: int | None) -> None:
        """Call it on the event loop. Processes that share a port get its connections by chance."""
        slots = settings.max_queue_bytes // settings.body_limit // (shared_by or 1)
        self._images = _ReadSlots(max(slots, 2), stall_seconds=2)
        self._others = _ReadSlots(2, stall_seconds=0.2)  # So a probe never waits behind an upload.
        self._app = app
        self._calls: dict[asyncio.Task[None], _Call] = {}
        options = {
            "grpc.so_reuseport": int(shared_by is not None),
            "grpc.http2.lookahead_bytes": _UNREAD_BYTES,
            "grpc.http2.bdp_probe": 0,  # It would raise that to megabytes.
            "grpc.max_receive_message_length": int(settings.body_limit),
            "grpc.max_connection_idle_ms": max(int(settings.idle_timeout * 1000), 1),
        }
        self._server = grpc.aio.server(
            handlers=[self._handlers(service) for service in METHODS],
            options=[(name, min(value, _LARGEST_OPTION)) for name, value in options.items()],
        )

    async def start(self, address: str) -> None:
        try:
            self._server.add_insecure_port(address)
        except RuntimeError:
            raise SettingsError(f"Cannot listen on {address}. Give another --grpc-port.") from None
        await self._server.start()

    async def stop(self, seconds: float) -> None:
        """Close the port, send the clients elsewhere, and give their calls so long to end."""
        for call in self._calls.values():
            if call.is_stream:  # It has no end of its own.
                call.has_left.set()
        await self._server.stop(seconds)
        if self._calls:
            await asyncio.wait(self._calls, timeout=seconds)

    def _handlers(self, service: str) -> grpc.GenericRpcHandler:
        # As a stream, a request is read only once its key and the queue have been checked.
        def handler(path: str) -> grpc.RpcMethodHandler:
            if path == WATCH:
                return grpc.stream_stream_rpc_method_handler(partial(self._answer, path))
            return grpc.stream_unary_rpc_method_handler(partial(self._answer, path))

        handlers = {name: handler(f"/{service}/{name}") for name in METHODS[service]}
        return grpc.method_handlers_generic_handler(service, handlers)

    async def _answer(self, path: str, _requests: object, context: Any) -> bytes | None:
        call = _Call(path, context, self._images if path == INFER else self._others)
        task = asyncio.create_task(call.run(self._app))
        self._calls[task] = call
        task.add_done_callback(self._calls.pop)
        try:
            # gRPC cancels this when its client leaves. The application expects a disconnect.
            await asyncio.shield(task)
        finally:
            call.has_left.set()
        return call.finish()


class _ReadSlots:
    """Bounds the memory of unfinished messages, by reading only so many at once.

    grpcio shows a message only when it is whole, so each that is being read counts as the largest.
    """

    def __init__(self, slots: int, stall_seconds: float) -> None:
        self._slots, self._stall_seconds = slots, stall_seconds
        self._reading: list[asyncio.Future[None]] = []  # Both have the oldest first.
        self._waiting: list[asyncio.Future[None]] = []

    async def read(self, context: Any) -> object:
        turn = asyncio.get_running_loop().create_future()
        self._waiting.append(turn)
        try:
            self._give_turns()
            await asyncio.shield(turn)
            return await self._unless_stalled(context.read(), turn)
        finally:
            for turns in (self._reading, self._waiting):
                if turn in turns:
                    turns.remove(turn)
            self._give_turns()

    def _give_turns(self) -> None:
        # The newest first, or it would wait for each stalled call to be found out.
        while self._waiting and len(self._reading) < self._slots:
            self._reading.append(self._waiting.pop())
            self._reading[-1].set_result(None)
        if len(self._waiting) > _MOST_WAITING:
            self._waiting.pop(0).set_exception(self._refusal())

    async def _unless_stalled(
        self, message: Awaitable[object], turn: "asyncio.Future[None]"
    ) -> object:
        """The older half may take their time, so that a slow network still gets some through."""
        read = asyncio.ensure_future(message)
        polls = 0  # not seconds, which pass also while the loop is busy
        try:
            while not (await asyncio.wait([read], timeout=self._stall_seconds / _POLLS))[0]:
                polls += 1
                if polls >= _POLLS and self._waiting and turn in self._reading[self._slots // 2 :]:
                    raise self._refusal()
            return read.result()
        finally:
            read.cancel()

    def _refusal(self) -> OverloadedError:
        return OverloadedError(
            f"The server reads {self._slots} messages at once, and more are slow to arrive. "
            "Retry in a moment, or send fewer at a time."
        )


class _Call:
    """One call, as an ASGI request."""

    def __init__(self, path: str, context: Any, readers: _ReadSlots) -> None:
        self.is_stream, self.has_left = path == WATCH, asyncio.Event()
        self._scope, self._context = _scope(path, context), context
        self._readers, self._is_read = readers, False
        self._status, self._body = 500, b""
        self._metadata: list[tuple[str, str]] = []

    async def run(self, app: ASGIApp) -> None:
        try:
            await app(self._scope, self._receive, self._send)
        except Exception:
            logger.exception("A gRPC call failed")

    def finish(self) -> bytes | None:
        """Set the call's status, and give its reply if it has one."""
        context, metadata = self._context, self._metadata
        if self._status == 200 and not self.is_stream:
            context.set_trailing_metadata(metadata)
            return self._body
        status, code, message = self._error()
        context.set_trailing_metadata([*metadata, ("x-error-code", code)])
        context.set_code(_CODES.get(status, StatusCode.INTERNAL))
        context.set_details(message)
        return None

    def _error(self) -> tuple[int, str, str]:
        if self._body:
            problem = orjson.loads(self._body)["error"]
            return self._status, problem["code"], problem["message"]
        error = ShuttingDownError() if self._status == 200 else internal_error()
        return error.status, error.code, str(error)

    async def _receive(self) -> Message:
        if not self._is_read:
            self._is_read = True
            with suppress(grpc.aio.BaseError):
                if isinstance(message := await self._readers.read(self._context), bytes):
                    return {"type": "http.request", "body": message}
            self.has_left.set()
        await self.has_left.wait()
        return {"type": "http.disconnect"}

    async def _send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._status = message["status"]
            headers = (each for each in message["headers"] if each[0] in _REPLY_HEADERS)
            self._metadata = [(name.decode(), value.decode()) for name, value in headers]
        elif not (self.is_stream and self._status == 200):
            self._body += message.get("body", b"")
        elif message.get("body"):
            with suppress(grpc.aio.BaseError):  # The client has left.
                await self._context.write(message["body"])


def _scope(path: str, context: Any) -> Scope:
    # gRPC has its own framing and compression, and the values of binary metadata are not text.
    headers = [
        (name.encode(), value.encode(errors="replace"))
        for name, value in context.invocation_metadata()
        if isinstance(value, str) and not name.startswith("content-")
    ]
    host, _, port = unquote(context.peer()).partition(":")[2].rpartition(":")  # ipv6:[::1]:5000
    return {
        "type": "http",
        "asgi": {"version": "3.0"},
        "http_version": "2",
        "scheme": "http",
        "method": "POST",
        "path": path,
        "query_string": b"",
        "headers": headers,
        "client": (host.strip("[]"), int(port)) if port.isdigit() else None,
        IS_GRPC: True,
    }
