"""`laplace-serve serve`, from opening its ports to the end of its drain.

With one process, a request goes from `connections.py` straight to the application of `app.py`.
With several, `supervisor.py` hands its connection to a front end.
"""

import asyncio
import logging
import math
import resource
import signal
import socket
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from types import FrameType

from threadpoolctl import threadpool_limits

from ...models.base import processes
from ...models.base.errors import SettingsError
from ...models.base.machine import available_cpus, gpu_count, has_nvidia_device, memory_limit
from ..base.logs import set_up_logging
from ..base.settings import Settings
from ..http.access import warn_of_exposure
from ..registry.catalog import Models
from ..tracing import start_tracing, stop_tracing
from .app import Backend, build_app
from .connections import GrpcPort, HttpServer, listen, tune_garbage_collector, url_of

logger = logging.getLogger(__name__)

_OPEN_FILES = 2**16

# Enough to feed the fastest GPU with photos.
_FRONT_ENDS_A_GPU = 16
# On a CPU the network takes most of the time, even a small one.
_CPUS_A_FRONT_END = 4
_MEMORY_A_FRONT_END = 512 * 2**20  # They then take a fifth of the memory at most.

Announce = Callable[[str, str | None, Models], None]


def run(settings: Settings, announce: Announce) -> None:
    """Serve until SIGTERM or Ctrl-C. Once ready, `announce` gets the URL and gRPC's address."""
    set_up_logging(settings)
    start_tracing()
    _allow_more_open_files()
    count = front_end_count(settings)
    # As process 1 of a container, it would otherwise ignore SIGTERM while the model loads.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with ExitStack() as ports:  # Before the slow part, to fail early.
        listener, grpc_port = ports.enter_context(listen(settings.host, settings.port)), None
        if settings.grpc_port is not None:
            grpc_port = ports.enter_context(closing(GrpcPort(settings.host, settings.grpc_port)))
        tune_garbage_collector()  # Before the models, which must stay collectable.
        server = _Server(settings, count, listener, grpc_port, announce)
        # The workers are the parallelism. Threads of their own in BLAS would only compete.
        with threadpool_limits(1, user_api="blas"):
            server.run([listener] if count == 1 else [])
    stop_tracing()


def front_end_count(settings: Settings) -> int:
    """1 means that there are no other processes at all."""
    devices = settings.device.split(",")
    count = settings.processes or max(_best_count(devices), min(len(devices), 2))
    if count > 1 and not processes.ARE_SUPPORTED:
        raise SettingsError("Several processes need Linux. Give --processes 1, and one --device.")
    if count == 1 and len(devices) > 1:
        raise SettingsError("Several devices need several processes. Leave --processes out.")
    return count


def _best_count(devices: list[str]) -> int:
    if not processes.ARE_SUPPORTED:
        return 1
    cpus, most = available_cpus(), memory_limit() // _MEMORY_A_FRONT_END
    if devices[0] == "cpu" or (devices == ["auto"] and not has_nvidia_device()):
        return min(math.ceil(cpus / _CPUS_A_FRONT_END), most)
    gpus = max(gpu_count(), 1) if devices == ["auto"] else len(devices)
    return min(cpus, _FRONT_ENDS_A_GPU * gpus, most)


class _Server(HttpServer):
    """The process that gets the signals."""

    def __init__(
        self,
        settings: Settings,
        count: int,
        listener: socket.socket,
        grpc_port: GrpcPort | None,
        announce: Announce,
    ) -> None:
        """Blocks until the models are loaded."""
        self._listener, self._grpc_port, self._announce = listener, grpc_port, announce
        self._stop_at, self._supervisor = math.inf, None
        if count == 1:
            self._backend = Backend(settings)
            app = build_app(self._backend)
        else:
            from .supervisor import Supervisor  # Linux only

            self._supervisor = Supervisor(settings, count, listener)
            self._backend, app = self._supervisor.backend, self._supervisor.app
        super().__init__(app, settings, lifespan="on")

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        grpc = self._grpc_port
        try:
            if self._supervisor:
                await self._supervisor.start(grpc and grpc.share())
            elif grpc:
                grpc.close()
                await self.start_grpc(grpc.address, shared_by=None)
        except Exception:
            await self.lifespan.shutdown()
            raise
        warn_of_exposure(self.settings)
        self._announce(url_of(self._listener), grpc and grpc.address, self._backend.models)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Uvicorn's own would stop listening at once, and die of the signal in the end."""
        if sig == signal.SIGINT and self.should_exit:
            asyncio.get_running_loop().call_soon_threadsafe(self._backend.end_drain)
            self.force_exit = True
        # Load balancers keep sending for some seconds. Someone at a terminal need not wait.
        has_grace = sig == signal.SIGTERM and not self._backend.drain.has_begun
        self._stop_at = time.monotonic() + (self.settings.shutdown_grace if has_grace else 0)
        self._backend.drain.has_begun = True

    async def on_tick(self, counter: int) -> bool:
        self.should_exit = time.monotonic() >= self._stop_at
        if not (self._supervisor or self.should_exit):
            self.accept_waiting(self._listener)
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        backend, supervisor = self._backend, self._supervisor
        logger.info("Stopping, with %d images left to answer", backend.scorer.admission.images)
        asyncio.get_running_loop().call_later(self.settings.drain_timeout, backend.end_drain)
        if supervisor:
            deadline = time.monotonic() + self.shutdown_seconds + 1
            await supervisor.stop(lambda: self.force_exit or time.monotonic() > deadline)
        await super().shutdown(sockets)
        if self.force_exit:  # Uvicorn then skips this, and the workers would outlive the loop.
            await self.lifespan.shutdown()
        if supervisor:  # Only now, since a job may have been loading its bundle.
            supervisor.engines.kill(for_good=True)


def _allow_more_open_files() -> None:
    """The usual soft limit, 1024, is below what a full queue's connections take."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
