"""The parent's side of the engine processes: it starts them, and loads bundles into them."""

import itertools
import logging
import secrets
import threading
import time
import weakref
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue

import numpy as np

from ....models.base.backbone import Backbone
from ....models.base.errors import DeviceError
from ....models.base.processes import Child
from ....models.bundle.bundle import Bundle, read_bundle
from ....models.engines.devices import gpu_count, gpu_number, parse_device
from ....models.head.head import Scores
from ....models.predictor import Predictor
from ...base.settings import Settings
from .engine_process import Address, Network, Opened, serve_engines
from .remote_engine import EngineClient, EngineGoneError, Placement, RemoteEngine, client_of
from .shared import SharedObject

logger = logging.getLogger(__name__)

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
