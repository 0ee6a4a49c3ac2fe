"""A server's life, from its start to the end of its drain, on top of Uvicorn's.

The port for gRPC, which is held from the start but served only once the models are loaded.
"""

import asyncio
import logging
import math
import signal
import socket
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from types import FrameType
from typing import TYPE_CHECKING

import uvicorn
from starlette.types import ASGIApp

from ...models.base.errors import require
from ..base.settings import Settings
from .app import Backend
from .connections import LAST_REPLY_SECONDS, Connection, accept_waiting, listen, uvicorn_config

if TYPE_CHECKING:
    from ..api.grpc_server import GrpcServer


class GrpcPort:
    """grpcio takes no socket of ours, so this one only keeps the port for it."""

    def __init__(self, host: str, port: int) -> None:
        require("grpc", extra="grpc", purpose="--grpc-port")
        self._socket = listen(host, port, "--grpc-port")
        host, port = self._socket.getsockname()[:2]
        self.address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"

    def close(self) -> None:
        self._socket.close()

    def share(self) -> None:
        """Let the front ends listen. A second server, which starts as this one did, still fails."""
        family, address = self._socket.family, self._socket.getsockname()
        self._socket.close()
        self._socket = holder = socket.socket(family)
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # past an earlier run's closes
        holder.bind(address)
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)


async def start_grpc(
    app: ASGIApp, settings: Settings, address: str, *, shared_by: int | None
) -> "GrpcServer":
    from ..api.grpc_server import GrpcServer

    server = GrpcServer(app, settings, shared_by=shared_by)
    await server.start(address)
    return server


@asynccontextmanager
async def draining(
    grpc: "GrpcServer | None", http: uvicorn.Server, settings: Settings
) -> AsyncIterator[None]:
    """Around Uvicorn's shutdown, which then waits for gRPC's calls as for its own requests."""
    if grpc is None:
        yield
        return
    stopping = asyncio.create_task(grpc.stop(settings.drain_timeout + LAST_REPLY_SECONDS - 1))
    http.server_state.tasks.add(stopping)
    stopping.add_done_callback(http.server_state.tasks.discard)
    try:
        yield
    finally:
        await grpc.stop(0)  # After a second Ctrl-C, Uvicorn has not waited.


logger = logging.getLogger(__name__)


class Server(uvicorn.Server):
    """It answers on the sockets given to `run`. A subclass may open a port in its own way."""

    def __init__(
        self,
        backend: Backend,
        app: ASGIApp,
        on_ready: Callable[[Backend], None],
        grpc_port: GrpcPort | None = None,
    ) -> None:
        super().__init__(uvicorn_config(app, backend.settings, lifespan="on"))
        self.is_serving = False
        self._backend, self._on_ready = backend, on_ready
        self._app, self._grpc_port, self._grpc = app, grpc_port, None
        self._stop_at = self._last_reply_at = math.inf

    async def open_port(self) -> None:
        if port := self._grpc_port:
            port.close()
            settings = self._backend.settings
            self._grpc = await start_grpc(self._app, settings, port.address, shared_by=None)

    async def close_port(self) -> None:
        """Returns once its requests are answered."""

    def is_out_of_time(self) -> bool:
        return time.monotonic() > self._last_reply_at

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._listeners = sockets or []
        try:
            await self.open_port()
        except Exception:
            self.should_exit = True
            await self.lifespan.shutdown()
            raise
        self.is_serving = True
        self._on_ready(self._backend)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Uvicorn's own would stop listening at once, and die of the signal in the end."""
        backend = self._backend
        if sig == signal.SIGINT and self.should_exit:
            asyncio.get_running_loop().call_soon_threadsafe(backend.end_drain)
            self.force_exit = True
        # Load balancers keep sending for some seconds. Someone at a terminal need not wait.
        is_patient = sig == signal.SIGTERM and not backend.drain.has_begun
        self._stop_at = time.monotonic() + (backend.settings.shutdown_grace if is_patient else 0)
        backend.begin_drain()

    async def on_tick(self, counter: int) -> bool:
        if time.monotonic() >= self._stop_at:
            self.should_exit = True
        for listener in self._listeners:
            await accept_waiting(listener, self._connection)
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        backend, seconds = self._backend, self._backend.settings.drain_timeout
        logger.info("Stopping, with %d images left to answer", backend.scorer.admission.images)
        asyncio.get_running_loop().call_later(seconds, backend.end_drain)
        self._last_reply_at = time.monotonic() + math.ceil(seconds) + LAST_REPLY_SECONDS + 1
        await self.close_port()
        async with draining(self._grpc, self, backend.settings):
            await super().shutdown(sockets)
        if self.force_exit:  # Uvicorn then skips this, and the workers would outlive the loop.
            await self.lifespan.shutdown()

    def _connection(self) -> Connection:
        return Connection(self.config, server_state=self.server_state, app_state={})
