"""The parent's side of the engine processes: it starts them, and loads bundles into them.

The process that owns a device. It runs networks on pixels in shared memory, and nothing else.

A thread serves each caller, and a GPU's engine joins their calls into batches.

An engine that runs in the engine processes, as the parent and the front ends call it.
"""

import gc
import itertools
import logging
import os
import random
import secrets
import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from multiprocessing import AuthenticationError
from multiprocessing.connection import (
    Client,
    Connection,
    Listener,
    answer_challenge,
    deliver_challenge,
)
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NamedTuple

import numpy as np

from ....models.base.backbone import Activations, Backbone, Normalisation
from ....models.base.errors import DeviceError, LaplaceServeError
from ....models.base.machine import gpu_count, gpu_number, is_fatal_to_cuda, parse_device, show_only
from ....models.base.processes import Child, MemoryHandle, SharedMemory
from ....models.bundle.bundle import Bundle, read_bundle
from ....models.bundle.load_check import ReferenceInputs, check_engine
from ....models.engines import Engine, open_engine, run_engine, warmed_sizes
from ....models.engines.base import DeviceEngine
from ....models.head.head import Scores
from ....models.predictor import Predictor
from ...base.logs import set_up_logging
from ...base.settings import Settings
from ...inference.capacity import Capacity
from ...registry.loader import trim_heap
from .channel import SharedObject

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


_numbers = itertools.count()
_Retired = SimpleQueue[tuple[int, list[tuple[EngineClient, Opened]]]]


class SharedPredictor(Predictor):
    """The parent's. Front ends copy it from `shared`, and engine processes run its network."""

    def __init__(self, bundle: Bundle, engine: RemoteEngine, folder: Path) -> None:
        super().__init__(bundle, engine, folder)
        # The head computes some arrays on first use, which are to be shared too.
        self.score(np.zeros((1, *self.preprocessing.shape), np.float32))
        self.key = next(_numbers)
        heads = Bundle(bundle.manifest, Backbone(b""), bundle.head, None, bundle.source_heads)
        self.shared = SharedObject(heads)
        heads = self.shared.handle.load()
        self.head, self.source_heads = heads.head, heads.source_heads

    def warm_up(self) -> None:
        assert isinstance(self.engine, RemoteEngine)
        self.engine.check()

    def score(self, pixels: np.ndarray) -> Scores:
        """The parent scores only to test the engine, and so on every device."""
        assert isinstance(self.engine, RemoteEngine)
        copies = np.concatenate([pixels] * len(self.engine.placement.addresses))
        return self.score_activations(self.engine.run_on_each(pixels), copies)


class _Process:
    def __init__(self, settings: Settings, device: str) -> None:
        address = Address(f"\0laplace-serve-{secrets.token_hex(16)}", secrets.token_bytes(32))
        self.child = Child("engine", serve_engines, settings, address, device)
        self.client = client_of(address)

    def is_alive(self) -> bool:
        return self.child.process.poll() is None

    def wait_until_it_listens(self) -> None:
        while self.is_alive():
            with suppress(EngineGoneError):
                return self.client.call("tidy")
            time.sleep(0.02)
        raise EngineGoneError


class Engines:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._lock = threading.Lock()
        self._first = parse_device(settings.device.split(",")[0])
        self._processes = {"first": _Process(settings, self._first)}  # and the others by device
        self._have_worked: set[str] = set()
        self._deaths, self._is_closed = 0, False
        self._retired: _Retired = SimpleQueue()
        threading.Thread(target=_keep_unloading, args=[self._retired], daemon=True).start()

    def open(
        self, folder: Path, *, device: str | None = None, engine: str | None = None
    ) -> Predictor:
        """The registry's `Opener`. It starts a process again that has died."""
        bundle, settings = read_bundle(folder), self._settings
        devices = [parse_device(each) for each in (device or settings.device).split(",")]
        if is_auto := devices == ["auto"]:
            devices += [f"cuda:{index}" for index in range(1, gpu_count())]
        preprocessing, number = bundle.manifest.preprocessing, next(_numbers)
        network = Network(bundle.reference_inputs, preprocessing.shape, preprocessing.normalisation)
        loaded: list[tuple[EngineClient, Opened]] = []

        def load(place: str, device: str) -> None:
            client = self._process(place, device).client
            name = loaded[0][1].name if loaded else engine or settings.engine
            loaded.append(
                (client, client.call("open", number, bundle.backbone, network, name, device))
            )
            client.call("tidy")

        try:
            for index, each in enumerate(devices):
                is_first = index == 0 and gpu_number(each) == gpu_number(self._first)
                place = "first" if is_first else each
                try:
                    try:
                        load(place, each)
                    except EngineGoneError:  # One death says nothing about the bundle.
                        load(place, each)
                except DeviceError as error:
                    # A GPU that dies must not stop the others, but a wrong --device is refused.
                    may_be_left = place in self._have_worked or (is_auto and loaded)
                    if not may_be_left or (not loaded and index == len(devices) - 1):
                        raise _named(each, error) from None
                    logger.warning("Leaving %s unused. %s", each, _named(each, error))
                    continue
                self._have_worked.add(place)
                if is_auto and loaded[0][1].device == "cpu":
                    if gpus := sorted(self._have_worked - {"first"}):  # The first may have died.
                        with suppress(DeviceError):
                            predictor = self.open(folder, device=",".join(gpus), engine=engine)
                            self._retired.put((number, loaded))
                            return predictor
                    break
        except BaseException:
            self._retired.put((number, loaded))
            raise
        everywhere = loaded[0][1]._replace(device=",".join(each.device for _, each in loaded))
        addresses = [client.address for client, _ in loaded]
        remote = RemoteEngine(Placement(number, addresses, everywhere, settings.precision))
        weakref.finalize(remote, self._retired.put, (number, loaded))
        return SharedPredictor(bundle, remote, folder)

    def pids(self) -> list[int]:
        return [each.child.process.pid for each in list(self._processes.values())]

    def have_died(self) -> bool:
        """Whether any has since the last call."""
        with self._lock:
            self._forget_dead()
            deaths, self._deaths = self._deaths, 0
        return deaths > 0

    def kill(self, *, for_good: bool = False) -> None:
        """Waits for nothing: a process that is stuck in the GPU's driver may take long to die."""
        with self._lock:
            self._is_closed = for_good
            for process in self._processes.values():
                process.child.process.kill()

    def _forget_dead(self) -> None:
        for place in [place for place, each in self._processes.items() if not each.is_alive()]:
            code = self._processes.pop(place).child.process.returncode
            self._deaths += 1
            if not self._is_closed:
                logger.error("An engine's process ended with status %s. Starting another.", code)

    def _process(self, place: str, device: str) -> _Process:
        with self._lock:
            if self._is_closed:
                raise EngineGoneError
            self._forget_dead()
            if place not in self._processes:
                self._processes[place] = _Process(self._settings, device)
            process = self._processes[place]
        process.wait_until_it_listens()
        return process


def _named(device: str, error: DeviceError) -> DeviceError:
    """Each process knows its own GPU as cuda:0."""
    return DeviceError(str(error).replace("cuda:0", device)) if gpu_number(device) else error


def _keep_unloading(retired: _Retired) -> None:
    """On a thread, since the last reference to a model may go anywhere, also inside a lock."""
    while True:
        number, loaded = retired.get()
        for client, _ in loaded:
            with suppress(DeviceError, OSError):
                client.call("close", number)
