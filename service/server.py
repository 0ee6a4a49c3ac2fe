"""The server process, from its socket to its shutdown."""

import asyncio
import errno
import gc
import logging
import math
import signal
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from types import FrameType

import uvicorn
from threadpoolctl import threadpool_limits

from ..models.base.errors import SettingsError
from .app import create_app
from .backlog import accept_waiting
from .catalog import Models
from .connections import Connection
from .core import Core
from .logs import set_up_logging
from .settings import Settings

logger = logging.getLogger(__name__)

_BACKLOG = 2048
_OPEN_FILES = 2**16
# After the drain: time for the batches in the engine to end and the last replies to leave.
_LAST_REPLY_SECONDS = 3


def run(settings: Settings, announce: Callable[[str, Core], None]) -> None:
    """Serve until SIGTERM or Ctrl-C. `announce` gets the URL once requests are answered."""
    set_up_logging(settings)
    _allow_more_open_files()
    # As process 1 of a container, it would otherwise ignore SIGTERM while the model loads.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with _listen(settings.host, settings.port) as listener:  # Before the slow part, to fail early.
        # Full collections need not walk all that was imported. Models must stay collectable.
        gc.collect()
        gc.freeze()
        core = Core(settings, Models(settings))
        # The workers are the parallelism. Threads of their own in BLAS would only compete.
        with threadpool_limits(1, user_api="blas"):
            _Server(core, lambda: announce(_url(listener), core)).run([listener])


class _Server(uvicorn.Server):
    def __init__(self, core: Core, on_ready: Callable[[], None]) -> None:
        settings = core.settings
        super().__init__(
            uvicorn.Config(
                create_app(core),
                http=Connection,
                ws="none",
                lifespan="on",
                backlog=_BACKLOG,
                log_config=None,
                access_log=False,
                server_header=False,
                timeout_keep_alive=math.ceil(settings.idle_timeout),
                timeout_graceful_shutdown=math.ceil(settings.drain_timeout) + _LAST_REPLY_SECONDS,
            )
        )
        self._core = core
        self._on_ready = on_ready
        self._stop_at = math.inf

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._listeners = sockets or []
        self._on_ready()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Uvicorn's own would stop listening at once, and die of the signal in the end."""
        if sig == signal.SIGINT and self.should_exit:
            asyncio.get_running_loop().call_soon_threadsafe(self._end_drain)
            self.force_exit = True
        # Load balancers keep sending for some seconds. Someone at a terminal need not wait.
        is_patient = sig == signal.SIGTERM and not self._core.draining
        self._stop_at = time.monotonic() + (self._core.settings.shutdown_grace if is_patient else 0)
        self._core.begin_drain()

    async def on_tick(self, counter: int) -> bool:
        if time.monotonic() >= self._stop_at:
            self.should_exit = True
        for listener in self._listeners:
            await accept_waiting(listener, self._connection, _BACKLOG)
        return await super().on_tick(counter)

    def _connection(self) -> Connection:
        return Connection(self.config, self.server_state, self.lifespan.state)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        logger.info("Stopping, with %d images left to answer", self._core.admission.images)
        loop = asyncio.get_running_loop()
        loop.call_later(self._core.settings.drain_timeout, self._end_drain)
        await super().shutdown(sockets)
        if self.force_exit:  # Uvicorn then skips this, and the workers would outlive the loop.
            await self.lifespan.shutdown()

    def _end_drain(self) -> None:
        self._core.scheduler.close()
        for connection in self.server_state.connections:
            if isinstance(connection, Connection):
                connection.cut_off()


def _allow_more_open_files() -> None:
    """The usual soft limit, 1024, is below what a full queue's connections take."""
    if sys.platform == "win32":
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _listen(host: str, port: int) -> socket.socket:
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
                f"Port {port} on {host} is in use. Stop what runs there, or give another --port."
            ) from None
        raise SettingsError(
            f"Cannot listen on {host}, port {port}: {error.strerror}. Check --host and --port."
        ) from None
    listener.setblocking(False)
    # Connections inherit this. Without it, a reply's body can wait 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    if host in ("0.0.0.0", "::"):
        host = "localhost"
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
