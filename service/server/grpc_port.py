"""The port for gRPC, which is held from the start but served only once the models are loaded."""

import asyncio
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING

import uvicorn
from starlette.types import ASGIApp

from ...models.base.extras import require
from ..base.settings import Settings
from .connections import LAST_REPLY_SECONDS
from .sockets import listen

if TYPE_CHECKING:
    from ..api.grpc.transport import GrpcServer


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
    from ..api.grpc.transport import GrpcServer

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
