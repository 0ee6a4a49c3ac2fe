"""The process that owns a device. It runs networks on pixels in shared memory, and nothing else.

A thread serves each caller, and a GPU's engine joins their calls into batches.
"""

import gc
import logging
import os
import threading
from contextlib import nullcontext, suppress
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, Listener, answer_challenge, deliver_challenge
from typing import Any, NamedTuple

import numpy as np

from ....models.base.arrays import Activations
from ....models.base.backbone import Backbone
from ....models.base.errors import DeviceError, LaplaceServeError
from ....models.base.processes import MemoryHandle
from ....models.bundle.load_check import ReferenceInputs, check_engine
from ....models.engines import Engine, open_engine, run_engine, warmed_sizes
from ....models.engines.devices import gpu_number, is_fatal_to_cuda, show_only
from ....models.images.normalisation import Normalisation
from ...base.heap import trim_heap
from ...base.logs import set_up_logging
from ...base.settings import Settings
from ...inference.capacity import Capacity

logger = logging.getLogger(__name__)


class Address(NamedTuple):
    socket: str
    key: bytes  # Other users can see the socket, and the messages are pickles.


class Network(NamedTuple):
    """What the load check needs, in the order of its arguments."""

    references: ReferenceInputs | None
    shape: tuple[int, int, int]
    normalisation: Normalisation


class Opened(NamedTuple):
    name: str
    device: str
    batch_sizes: list[int]


def serve_engines(settings: Settings, address: Address, device: str) -> None:
    set_up_logging(settings)
    show_only(device)
    engines = _Engines(settings)
    with Listener(address.socket, "AF_UNIX", 1024) as listener:
        while True:
            with suppress(OSError):
                caller = _Caller(engines, listener.accept())
                threading.Thread(
                    target=caller.serve, args=[address.key], name="caller", daemon=True
                ).start()


class _Engines:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._loaded: dict[int, tuple[Engine, Network]] = {}
        self._cpu_calls = threading.Semaphore(Capacity.plan(settings, on_gpu=False).engine_workers)

    def open(
        self, number: int, backbone: Backbone, network: Network, engine: str, device: str
    ) -> Opened:
        threads, precision = self._settings.threads_a_call, self._settings.precision
        here = "cuda:0" if gpu_number(device) else device  # the only GPU that this process sees
        opened = open_engine(
            backbone, engine=engine, device=here, threads=threads, precision=precision
        )
        check_engine(opened, *network)
        self._loaded[number] = opened, network
        sizes = warmed_sizes(opened, *network.shape[1:])
        return Opened(opened.name, opened.device if here == device else device, sizes)

    def check(self, number: int) -> None:
        engine, network = self._loaded[number]
        check_engine(engine, *network)

    def run(self, number: int, pixels: np.ndarray) -> Activations:
        engine, network = self._loaded[number]
        with self._cpu_calls if engine.device == "cpu" else nullcontext():
            return run_engine(engine, pixels, network.normalisation)

    def close(self, number: int) -> None:
        self._loaded.pop(number, None)
        self.tidy()

    def tidy(self) -> None:
        gc.collect()
        trim_heap()


class _Caller:
    def __init__(self, engines: _Engines, connection: Connection) -> None:
        self._engines, self._connection = engines, connection
        self._handle: MemoryHandle | None = None

    def serve(self, key: bytes) -> None:
        with self._connection as connection, suppress(OSError, EOFError, AuthenticationError):
            deliver_challenge(connection, key)  # Here, so that a silent caller holds up no other.
            answer_challenge(connection, key)
            while True:
                connection.send(self._answer(*connection.recv()))

    def _answer(self, method: str, *arguments: Any) -> tuple[Any, Exception | None]:
        try:
            work = self._run if method == "run" else getattr(self._engines, method)
            return work(*arguments), None
        except Exception as error:
            if is_fatal_to_cuda(error):
                logger.error("This engine's process can no longer use its GPU: %s", error)
                os._exit(1)  # The parent starts another.
            if isinstance(error, LaplaceServeError | MemoryError | OSError):
                return None, error.with_traceback(None)
            # An engine's own errors may not survive a pickle.
            return None, DeviceError(f"{type(error).__name__}: {error}")

    def _run(
        self, number: int, handle: MemoryHandle, shape: tuple[int, ...], dtype: str
    ) -> Activations:
        if handle != self._handle:
            self._memory, self._handle = handle.open(), handle
        return self._engines.run(number, np.ndarray(shape, dtype, self._memory))
