"""The server process, from its socket to its shutdown."""

import asyncio
import gc
import logging
import math
import signal
import socket
import sys
import time
from collections.abc import Callable
from types import FrameType

import uvicorn
from threadpoolctl import threadpool_limits

from ..base.logs import set_up_logging
from ..base.settings import Settings
from ..http.access import warn_of_exposure
from ..registry.catalog import Models
from .app import build_app
from .backend import Backend
from .connections import Connection
from .sockets import BACKLOG, accept_waiting, allow_more_open_files, listen, url_of

logger = logging.getLogger(__name__)

# After the drain: time for the batches in the engine to end and the last replies to leave.
_LAST_REPLY_SECONDS = 3


def run(settings: Settings, announce: Callable[[str, Models], None]) -> None:
    """Serve until SIGTERM or Ctrl-C. `announce` gets the URL once requests are answered."""
    set_up_logging(settings)
    allow_more_open_files()
    # As process 1 of a container, it would otherwise ignore SIGTERM while the model loads.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with listen(settings.host, settings.port) as listener:  # Before the slow part, to fail early.
        # Full collections need not walk all that was imported. Models must stay collectable.
        gc.collect()
        gc.freeze()
        backend = Backend(settings)
        warn_of_exposure(settings)
        # The workers are the parallelism. Threads of their own in BLAS would only compete.
        with threadpool_limits(1, user_api="blas"):
            _Server(backend, lambda: announce(url_of(listener), backend.models)).run([listener])


class _Server(uvicorn.Server):
    def __init__(self, backend: Backend, on_ready: Callable[[], None]) -> None:
        settings = backend.settings
        super().__init__(
            uvicorn.Config(
                build_app(backend),
                http=Connection,
                ws="none",
                lifespan="on",
                backlog=BACKLOG,
                log_config=None,
                access_log=False,
                server_header=False,
                timeout_keep_alive=math.ceil(settings.idle_timeout),
                timeout_graceful_shutdown=math.ceil(settings.drain_timeout) + _LAST_REPLY_SECONDS,
            )
        )
        self._backend = backend
        self._on_ready = on_ready
        self._stop_at = math.inf

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._listeners = sockets or []
        self._on_ready()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Uvicorn's own would stop listening at once, and die of the signal in the end."""
        if sig == signal.SIGINT and self.should_exit:
            asyncio.get_running_loop().call_soon_threadsafe(self._backend.end_drain)
            self.force_exit = True
        # Load balancers keep sending for some seconds. Someone at a terminal need not wait.
        is_patient = sig == signal.SIGTERM and not self._backend.drain.has_begun
        self._stop_at = time.monotonic() + (
            self._backend.settings.shutdown_grace if is_patient else 0
        )
        self._backend.begin_drain()

    async def on_tick(self, counter: int) -> bool:
        if time.monotonic() >= self._stop_at:
            self.should_exit = True
        for listener in self._listeners:
            await accept_waiting(listener, self._connection)
        return await super().on_tick(counter)

    def _connection(self) -> Connection:
        return Connection(self.config, server_state=self.server_state, app_state={})

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        logger.info(
            "Stopping, with %d images left to answer", self._backend.scorer.admission.images
        )
        loop = asyncio.get_running_loop()
        loop.call_later(self._backend.settings.drain_timeout, self._backend.end_drain)
        await super().shutdown(sockets)
        if self.force_exit:  # Uvicorn then skips this, and the workers would outlive the loop.
            await self.lifespan.shutdown()
