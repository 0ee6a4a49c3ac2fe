"""Engine processes. Each owns one device, and runs networks on pixels in shared memory.

The parent starts them and loads bundles into them (`Engines`). It and the front ends then use
them as they would any engine (`RemoteEngine`). In the process, a thread serves each caller, and a
GPU's engine joins their calls into batches. A network stays loaded for as long as the connection
that opened it.
"""

import itertools
import logging
import os
import random
import secrets
import socket
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Connection, answer_challenge, deliver_challenge
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...models.base.backbone import Activations, Backbone, Normalisation, concatenate
from ...models.base.errors import DeviceError, LaplaceServeError
from ...models.base.machine import gpu_count, gpu_number, is_fatal_to_cuda, parse_device, show_only
from ...models.base.processes import (
    Channel,
    Child,
    MemoryHandle,
    PeerGoneError,
    SharedMemory,
    SharedObject,
    give_back_memory,
)
from ...models.bundle.bundle import Bundle, read_bundle
from ...models.bundle.load_check import ReferenceInputs, check_engine
from ...models.engines import Engine, open_engine, run_engine, warmed_sizes
from ...models.engines.base import DeviceEngine
from ...models.head.head import Scores
from ...models.predictor import Predictor
from ..base.logs import set_up_logging
from ..base.settings import Settings
from ..inference.scheduler import Capacity

logger = logging.getLogger(__name__)


class _Address(NamedTuple):
    name: str
    key: bytes  # Other users can see the socket, and the messages are pickles.


class _Network(NamedTuple):
    """What the load check needs, in the order of its arguments."""

    references: ReferenceInputs | None
    shape: tuple[int, int, int]
    normalisation: Normalisation


class _Copy(NamedTuple):
    """Of a network, in one engine process."""

    address: _Address
    number: int
    engine: str
    device: str
    precision: str
    batch_sizes: list[int]


Placement = list[_Copy]


class _EngineGoneError(DeviceError):
    def __init__(self) -> None:
        super().__init__("The engine's process has ended. It may have run out of memory.")


class Engines:
    """The parent's engine processes. One that has died is started again by the next `open`."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._lock = settings, threading.Lock()
        self._first = parse_device(settings.device.split(",")[0])
        self._processes = {"first": _Process(settings, self._first)}  # and the others by device
        self._have_worked: set[str] = set()
        self._has_died = self._is_closed = False

    def open(
        self, folder: Path, *, device: str | None = None, engine: str | None = None
    ) -> Predictor:
        """The registry's `Opener`."""
        bundle, settings = read_bundle(folder), self._settings
        loaded = self._place(bundle, device or settings.device, engine or settings.engine)
        remote = RemoteEngine([copy for copy, _ in loaded], [opener for _, opener in loaded])
        # "auto" fell back on the CPU, but perhaps only because the first GPU has died.
        gpus = sorted(self._have_worked - {"first"})
        if device is None and self._first == "auto" and remote.device == "cpu" and gpus:
            with suppress(DeviceError):
                return self.open(folder, device=",".join(gpus), engine=engine)
        return SharedPredictor(bundle, remote, folder)

    def pids(self) -> list[int]:
        return [each.child.process.pid for each in list(self._processes.values())]

    def have_died(self) -> bool:
        """Whether any has since the last call."""
        with self._lock:
            self._forget_dead()
            has_died, self._has_died = self._has_died, False
        return has_died

    def kill(self, *, for_good: bool = False) -> None:
        """Waits for nothing: a process that is stuck in the GPU's driver may take long to die."""
        with self._lock:
            self._is_closed |= for_good
            for process in self._processes.values():
                process.child.process.kill()

    def _place(self, bundle: Bundle, wanted: str, engine: str) -> list[tuple[_Copy, "_Connection"]]:
        """A copy on each of the `wanted` devices."""
        devices, copies = [parse_device(each) for each in wanted.split(",")], []
        if is_auto := devices == ["auto"]:
            devices += [f"cuda:{index}" for index in range(1, gpu_count())]
        for index, device in enumerate(devices):
            is_first = index == 0 and gpu_number(device) == gpu_number(self._first)
            place = "first" if is_first else device
            load = partial(self._load, place, bundle, engine, device)
            try:
                try:
                    copies.append(load())
                except _EngineGoneError:  # One death says nothing about the bundle.
                    copies.append(load())
            except DeviceError as error:
                # Each process knows its own GPU as cuda:0.
                cause = str(error).replace("cuda:0", device) if gpu_number(device) else str(error)
                # A GPU that dies must not stop the others, but a wrong --device is refused.
                may_be_left = place in self._have_worked or (is_auto and copies)
                if not may_be_left or (not copies and index == len(devices) - 1):
                    raise DeviceError(cause) from None
                logger.warning("Leaving %s unused. %s", device, cause)
                continue
            self._have_worked.add(place)
            first, _ = copies[0]
            engine = first.engine
            if is_auto and first.device == "cpu":
                break
        return copies

    def _load(
        self, place: str, bundle: Bundle, engine: str, device: str
    ) -> tuple[_Copy, "_Connection"]:
        with self._lock:
            if self._is_closed:
                raise _EngineGoneError
            self._forget_dead()
            if place not in self._processes:
                self._processes[place] = _Process(self._settings, device)
            process = self._processes[place]
        preprocessing = bundle.manifest.preprocessing
        network = _Network(
            bundle.reference_inputs, preprocessing.shape, preprocessing.normalisation
        )
        try:
            opener = _Connection(process.address)
            copy = opener.call(_Host.open, bundle.backbone, network, engine, device)
            opener.call(_Host.free_memory)  # that of the first call's arguments
        except (_EngineGoneError, PeerGoneError):
            process.child.kill()  # It waits for the end, so that the next try starts another.
            raise _EngineGoneError from None
        return copy, opener

    def _forget_dead(self) -> None:
        for place, process in list(self._processes.items()):
            if (code := process.child.process.poll()) is None:
                continue
            del self._processes[place]
            self._has_died = True
            if not self._is_closed:
                logger.error("An engine's process ended with status %s. Starting another.", code)


class _Process:
    def __init__(self, settings: Settings, device: str) -> None:
        self.address = _Address(f"\0laplace-serve-{secrets.token_hex(16)}", secrets.token_bytes(32))
        with socket.socket(socket.AF_UNIX) as listener:  # So that a caller can wait for its start.
            listener.bind(self.address.name)
            listener.listen(1024)
            main = partial(_serve, settings, self.address, device, listener.fileno())
            self.child = Child("engine", main, [listener.fileno()])


class RemoteEngine(DeviceEngine):
    def __init__(self, placement: Placement, openers: Sequence["_Connection"] = ()) -> None:
        """The parent's has the `openers`, which close with it, and so unload the network."""
        self.placement, self._openers = placement, openers
        self.name, self.precision = placement[0].engine, placement[0].precision
        self.device = ",".join(copy.device for copy in placement)
        # All models on a device share its pool.
        pools = [_pools.setdefault(copy.address, _Pool(copy.address)) for copy in placement]
        self._copies = list(zip(pools, [copy.number for copy in placement], strict=True))

    def batch_sizes(self, height: int, width: int) -> list[int]:
        return self.placement[0].batch_sizes

    def run(self, pixels: np.ndarray, normalisation: Normalisation | None = None) -> Activations:
        """On the least busy device, whose process knows the normalisation already."""
        pool, number = min(self._copies, key=lambda each: len(each[0].busy) + random.random())
        return pool.run(number, pixels)

    def run_on_each(self, pixels: np.ndarray) -> Activations:
        """The rows of one device after another."""
        return concatenate([pool.run(number, pixels) for pool, number in self._copies])

    def check(self) -> None:
        for pool, number in self._copies:
            with pool.connection() as connection:
                connection.call(_Host.check, number)


class SharedPredictor(Predictor):
    """The parent's. Front ends copy it from `shared`, and engine processes run its network."""

    def __init__(self, bundle: Bundle, engine: RemoteEngine, folder: Path) -> None:
        super().__init__(bundle, engine, folder)
        # The head computes some arrays on first use, which are to be shared too.
        self.score(np.zeros((1, *self.preprocessing.shape), np.float32))
        heads = Bundle(bundle.manifest, Backbone(b""), bundle.head, None, bundle.source_heads)
        self.shared = SharedObject(heads)
        heads = self.shared.handle.load()
        self.head, self.source_heads = heads.head, heads.source_heads

    def warm_up(self) -> None:
        remote_engine(self).check()

    def score(self, pixels: np.ndarray) -> Scores:
        """The parent scores only to test the engine, and so on every device."""
        engine = remote_engine(self)
        repeated = np.concatenate([pixels] * len(engine.placement))
        return self.score_activations(engine.run_on_each(pixels), repeated)


def remote_engine(predictor: Predictor) -> RemoteEngine:
    assert isinstance(predictor.engine, RemoteEngine)
    return predictor.engine


class _Connection(Channel["_Host"]):
    memory: SharedMemory | None = None  # for the pixels of its call

    def __init__(self, address: _Address) -> None:
        try:
            super().__init__(Client(address.name, "AF_UNIX", address.key))
        except (ConnectionError, EOFError):
            raise _EngineGoneError from None


class _Pool:
    """Connections to one engine process, for any thread."""

    def __init__(self, address: _Address) -> None:
        self.busy: set[_Connection] = set()
        self._idle: list[_Connection] = []
        self._address = address

    def run(self, number: int, pixels: np.ndarray) -> Activations:
        with self.connection() as connection:
            if connection.memory is None or connection.memory.handle.size < pixels.nbytes:
                memory = SharedMemory(2 * pixels.nbytes)  # Only what is written takes memory.
                connection.call(_Host.attach, memory.handle)
                connection.memory = memory
            np.ndarray(pixels.shape, pixels.dtype, connection.memory.buffer)[:] = pixels
            return connection.call(_Host.run, number, pixels.shape, pixels.dtype.str)

    @contextmanager
    def connection(self) -> Iterator[_Connection]:
        try:
            connection = self._idle.pop()
        except IndexError:
            connection = _Connection(self._address)
        self.busy.add(connection)
        try:
            yield connection
        except PeerGoneError:
            raise _EngineGoneError from None
        finally:
            self.busy.discard(connection)
            if connection.is_idle:
                self._idle.append(connection)


_pools = weakref.WeakValueDictionary[_Address, _Pool]()


def _serve(settings: Settings, address: _Address, device: str, file: int) -> None:
    """An engine process's whole life."""
    set_up_logging(settings)
    show_only(device)
    listener, loaded = socket.socket(fileno=file), {}
    cpu_calls = threading.Semaphore(Capacity.plan(settings, on_gpu=False).engine_workers)
    for number in itertools.count():
        with suppress(OSError):
            connection = Connection(listener.accept()[0].detach())
            host = _Host(settings, address, number, loaded, cpu_calls)
            threading.Thread(target=host.serve, args=[connection], daemon=True).start()


@dataclass
class _Host:
    """What an engine process does for one connection."""

    settings: Settings
    address: _Address
    number: int
    loaded: dict[int, tuple[Engine, _Network]]  # by the number of the connection that opened it
    cpu_calls: threading.Semaphore

    def serve(self, connection: Connection) -> None:
        with connection, suppress(OSError, EOFError, AuthenticationError):
            deliver_challenge(connection, self.address.key)  # Here, to hold up no other caller.
            answer_challenge(connection, self.address.key)
            Channel(connection, self, _map_error).serve()
        if self.loaded.pop(self.number, None) is not None:
            give_back_memory()

    def open(self, backbone: Backbone, network: _Network, engine: str, device: str) -> _Copy:
        threads, precision = self.settings.threads_per_call, self.settings.precision
        here = "cuda:0" if gpu_number(device) else device  # the only GPU that this process sees
        opened = open_engine(
            backbone, engine=engine, device=here, threads=threads, precision=precision
        )
        check_engine(opened, *network)
        self.loaded[self.number] = opened, network
        sizes = warmed_sizes(opened, *network.shape[1:])
        device = opened.device if here == device else device
        return _Copy(self.address, self.number, opened.name, device, precision, sizes)

    def check(self, number: int) -> None:
        engine, network = self.loaded[number]
        check_engine(engine, *network)

    def attach(self, memory: MemoryHandle) -> None:
        self._memory = memory.open()

    def run(self, number: int, shape: tuple[int, ...], dtype: str) -> Activations:
        engine, network = self.loaded[number]
        with self.cpu_calls if engine.device == "cpu" else nullcontext():
            return run_engine(engine, np.ndarray(shape, dtype, self._memory), network.normalisation)

    def free_memory(self) -> None:
        give_back_memory()


def _map_error(error: Exception) -> Exception:
    if is_fatal_to_cuda(error):
        logger.error("This engine's process can no longer use its GPU: %s", error)
        os._exit(1)  # The parent starts another.
    if isinstance(error, LaplaceServeError | MemoryError | OSError):
        return error
    return DeviceError(f"{type(error).__name__}: {error}")  # An engine's own may not pickle.
