"""An engine that runs in the engine processes, as the parent and the front ends call it."""

import random
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from multiprocessing.connection import Client
from typing import Any, NamedTuple

import numpy as np

from ....models.base.arrays import Activations
from ....models.base.errors import DeviceError
from ....models.base.processes import SharedMemory
from ....models.engines.base import DeviceEngine
from ....models.images.normalisation import Normalisation
from .engine_process import Address, Opened


class EngineGoneError(DeviceError):
    def __init__(self) -> None:
        super().__init__("The engine's process has ended. It may have run out of memory.")


class _Line:
    """A connection for one call at a time, with memory of its own for that call's pixels."""

    def __init__(self, address: Address) -> None:
        self.connection = Client(address.socket, "AF_UNIX", address.key)
        self._memory: SharedMemory | None = None

    def share(self, pixels: np.ndarray) -> tuple[Any, ...]:
        if self._memory is None or self._memory.handle.size < pixels.nbytes:
            self._memory = SharedMemory(2 * pixels.nbytes)  # Only what is written takes memory.
        np.ndarray(pixels.shape, pixels.dtype, self._memory.buffer)[:] = pixels
        return self._memory.handle, pixels.shape, pixels.dtype.str


class EngineClient:
    """Blocking calls to one engine process, from any thread."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self._idle: list[_Line] = []
        self._busy: set[_Line] = set()

    def calls_under_way(self) -> int:
        return len(self._busy)

    def call(self, method: str, *arguments: Any, pixels: np.ndarray | None = None) -> Any:
        with self._line() as line:
            line.connection.send(
                (method, *arguments, *(() if pixels is None else line.share(pixels)))
            )
            value, error = line.connection.recv()
        if error is not None:
            raise error
        return value

    @contextmanager
    def _line(self) -> Iterator[_Line]:
        try:
            try:
                line = self._idle.pop()
            except IndexError:
                line = _Line(self.address)
            self._busy.add(line)
            try:
                yield line
            finally:
                self._busy.discard(line)
        except (ConnectionError, EOFError):
            raise EngineGoneError from None
        self._idle.append(line)


_clients = weakref.WeakValueDictionary[Address, EngineClient]()
_clients_lock = threading.Lock()


def client_of(address: Address) -> EngineClient:
    """All the models on a device share its lines."""
    with _clients_lock:
        return _clients.setdefault(address, EngineClient(address))


class Placement(NamedTuple):
    """Where a network is loaded."""

    number: int
    addresses: Sequence[Address]
    opened: Opened
    precision: str


class RemoteEngine(DeviceEngine):
    def __init__(self, placement: Placement) -> None:
        self.placement, self.precision = placement, placement.precision
        self.name, self.device, self._sizes = placement.opened
        self._clients = [client_of(address) for address in placement.addresses]

    def batch_sizes(self, height: int, width: int) -> list[int]:
        return self._sizes

    def run(self, pixels: np.ndarray, normalisation: Normalisation | None = None) -> Activations:
        """On the least busy device, whose process knows the normalisation already."""
        client = min(self._clients, key=lambda each: each.calls_under_way() + random.random())
        return client.call("run", self.placement.number, pixels=pixels)

    def run_on_each(self, pixels: np.ndarray) -> Activations:
        """The rows of one device after another."""
        runs = [each.call("run", self.placement.number, pixels=pixels) for each in self._clients]
        return Activations(*map(np.concatenate, zip(*runs, strict=True)))

    def check(self) -> None:
        for client in self._clients:
            client.call("check", self.placement.number)
