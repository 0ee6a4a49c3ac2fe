"""`laplace-serve serve`: one process, or several."""

import gc
import signal
import sys
from collections.abc import Callable
from contextlib import ExitStack

from threadpoolctl import threadpool_limits

from ..base.logs import set_up_logging
from ..base.settings import Settings
from ..http.access import warn_of_exposure
from ..inference.capacity import front_end_count
from ..registry.catalog import Models
from ..tracing.switch import start_tracing, stop_tracing
from .app import Backend, build_app
from .connections import allow_more_open_files, listen, url_of
from .server import GrpcPort, Server


def run(settings: Settings, announce: Callable[[str, str | None, Models], None]) -> None:
    """Serve until SIGTERM or Ctrl-C. Once ready, `announce` gets the URL and gRPC's address."""
    set_up_logging(settings)
    start_tracing()
    allow_more_open_files()
    count = front_end_count(settings)
    # As process 1 of a container, it would otherwise ignore SIGTERM while the model loads.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with ExitStack() as ports:  # Before the slow part, to fail early.
        listener, grpc_port = ports.enter_context(listen(settings.host, settings.port)), None
        if settings.grpc_port is not None:
            grpc_port = GrpcPort(settings.host, settings.grpc_port)
            ports.callback(grpc_port.close)

        def on_ready(backend: Backend) -> None:
            warn_of_exposure(settings)
            announce(url_of(listener), grpc_port and grpc_port.address, backend.models)

        # Full collections need not walk all that was imported. Models must stay collectable.
        gc.collect()
        gc.freeze()
        gc.set_threshold(10_000)  # At the usual 700, the requests in flight alone set it off.
        if count == 1:
            backend = Backend(settings)
            server, sockets = Server(backend, build_app(backend), on_ready, grpc_port), [listener]
        else:
            from .processes.supervisor import Supervisor

            server, sockets = Supervisor(settings, count, listener, on_ready, grpc_port), []
        # The workers are the parallelism. Threads of their own in BLAS would only compete.
        with threadpool_limits(1, user_api="blas"):
            server.run(sockets)
    stop_tracing()
