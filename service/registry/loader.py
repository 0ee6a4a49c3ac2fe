"""Fetches bundles from a folder or an object store, and loads them. For one thread only."""

import logging
import shutil
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Set
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from ...models.base.errors import BundleError, LaplaceServeError, raise_if_out_of_resources
from ...models.base.processes import give_back_memory
from ...models.bundle.bundle import read_bundle
from ...models.bundle.mirror import Mirror
from ...models.bundle.repository import BundleFolder, ModelFolder, read_bundle_folder
from ...models.io.stores import StoreError
from ...models.predictor import Predictor
from ..base.settings import Settings

logger = logging.getLogger(__name__)

# A bundle that failed is not read again until its files change, or until this has passed:
# the cause may have been the network or a lack of memory.
_RETRY_SECONDS = 300
_DOWNLOAD_RETRY_SECONDS = 15
_KEEP_SECONDS = 600  # A retired version's files stay this long, for a quick way back.
_SCRATCH_PREFIX = "laplace-serve-store-"

_has_garbage = threading.Event()

# From a bundle's folder to a predictor that is checked and warmed.
Opener = Callable[..., Predictor]


def opener(settings: Settings) -> Opener:
    """The one way in which the server opens a bundle."""
    return partial(
        Predictor.load,
        device=settings.device,
        engine=settings.engine,
        threads=settings.threads_per_call,
        precision=settings.precision,
    )


def release_memory() -> None:
    """Does nothing unless a bundle has been read or freed since the last call."""
    if _has_garbage.is_set():
        _has_garbage.clear()
        give_back_memory()


class _Failure(NamedTuple):
    message: str
    retry_at: float


class Loader:
    """Of one model's bundles. It remembers which are whole, and why the others failed."""

    def __init__(self, name: str, open: Opener, source: "Source") -> None:
        self.successes = self.failures = 0
        self.is_quiet = False  # while the caller reports failures itself
        self._name, self._open, self._source = name, open, source
        # A version that a request or a job still holds is never loaded a second time.
        self._alive = weakref.WeakValueDictionary[str, Predictor]()
        self._failed: dict[BundleFolder, _Failure] = {}
        self._whole: set[BundleFolder] = set()

    def in_memory(self, version: str) -> Predictor | None:
        """For any thread."""
        return self._alive.get(version)

    def load(self, listed: BundleFolder) -> Predictor | None:
        """None while its files change, since a failure then says nothing about them.

        Raises BundleError unless they are whole, even for a version that is in memory.
        """
        stored = self._source.fetch(listed)
        if stored is None or stored.version != listed.version:
            return None
        predictor = self.in_memory(stored.version or "")
        if predictor and stored in self._whole:
            return predictor
        earlier = self._failed.get(stored)
        if earlier and time.monotonic() < earlier.retry_at:
            raise BundleError(earlier.message)
        outcome = _outcome(read_bundle if predictor else self._open, stored.folder)
        _has_garbage.set()
        if read_bundle_folder(stored.folder) != stored:
            return None
        if isinstance(outcome, str):
            self._failed[stored] = _Failure(outcome, time.monotonic() + _RETRY_SECONDS)
            if not earlier or earlier.message != outcome:
                self.report(outcome)
            raise BundleError(outcome)
        self._whole.add(stored)
        if isinstance(outcome, Predictor):
            predictor = self._alive[outcome.version] = outcome
            predictor.name = self._name
            weakref.finalize(predictor, _has_garbage.set)
            self.successes += 1
        return predictor

    def report(self, message: str) -> None:
        self.failures += 1
        if not self.is_quiet:
            logger.error("Model %s: %s", self._name, self._source.named(message))

    def forget_changed(self, listing: ModelFolder) -> None:
        """Drop the verdicts on folders that have since changed or gone."""
        there = {*listing.bundles, listing.candidate_bundle}
        self._failed = {each: why for each, why in self._failed.items() if each in there}
        self._whole &= there


def _outcome(read: Callable[[Path], object], folder: Path) -> object:
    """What `read` gives, or its error as text: a traceback would hold the bundle's bytes."""
    try:
        return read(folder)
    except Exception as error:  # Engines raise what they like, and the others must go on.
        raise_if_out_of_resources(error)
        if isinstance(error, BundleError):
            return str(error)
        if isinstance(error, LaplaceServeError):
            return f"The bundle {folder} does not load. {error}"
        logger.debug("Loading %s failed", folder, exc_info=True)
        return f"The bundle {folder} does not run: {type(error).__name__}: {error}"


class Source:
    """A folder on this machine, which needs no care."""

    fault: str | None = None  # why `root` is not up to date

    def __init__(self, root: Path) -> None:
        self.root = root

    def named(self, message: str) -> str:
        """With the places as the user knows them."""
        return message

    def fetch(self, stored: BundleFolder) -> BundleFolder | None:
        """The bundle's folder with its large files, or None if it is gone. Raises BundleError."""
        return stored

    def tidy(self, in_use: Set[Path]) -> None:
        """Gives back the room of other bundles."""

    @contextmanager
    def following(self) -> Iterator[None]:
        yield


class StoreSource(Source):
    """Only threads of its own wait for the store, so an outage holds up no request and no exit."""

    def __init__(self, url: str, interval: float) -> None:
        self._mirror, self._interval = Mirror(url, _scratch_folder(self)), interval
        self._mirror.refresh()
        super().__init__(self._mirror.root)
        self._stop = threading.Event()
        self._last_needed: dict[Path, float] = {}
        self._failed: dict[Path, _Failure] = {}

    def named(self, message: str) -> str:
        return self._mirror.named(message)

    def fetch(self, stored: BundleFolder) -> BundleFolder | None:
        folder = stored.folder
        self._last_needed[folder] = time.monotonic()
        if self._mirror.lacks(folder):
            earlier, retry_at = self._failed.get(folder, (None, 0))
            if cause := self.fault or (time.monotonic() < retry_at and earlier):
                raise StoreError(cause)
            if cause := self._download(folder):
                self._failed[folder] = _Failure(cause, time.monotonic() + _DOWNLOAD_RETRY_SECONDS)
                if not (earlier or self.fault or self._stop.is_set()):
                    logger.error("%s", cause)
                raise StoreError(cause)
            self._failed.pop(folder, None)
        return read_bundle_folder(folder)

    def tidy(self, in_use: Set[Path]) -> None:
        now = time.monotonic()
        self._last_needed |= dict.fromkeys(in_use, now)
        for folder, needed in list(self._last_needed.items()):
            if now - needed > _KEEP_SECONDS:
                self._mirror.drop_large_files(folder)
                del self._last_needed[folder]
                self._failed.pop(folder, None)

    @contextmanager
    def following(self) -> Iterator[None]:
        self._stop = stop = threading.Event()
        if self._interval:
            threading.Thread(target=self._follow, args=[stop], name="store", daemon=True).start()
        try:
            yield
        finally:
            stop.set()

    def _follow(self, stop: threading.Event) -> None:
        while not stop.wait(self._interval):
            try:
                self._mirror.refresh()
            except Exception as error:  # Whatever it was, the next look may succeed.
                if not (self.fault or stop.is_set()):
                    logger.error("%s What is loaded goes on serving.", self._explain(error))
                self.fault = self._explain(error)
            else:
                if self.fault:
                    logger.info("Following %s again", self._mirror.url)
                self.fault = None

    def _download(self, folder: Path) -> str | None:
        """Gives the cause of a failure. The caller's thread is one that the exit waits for."""
        outcome = Future[str | None]()

        def download() -> None:
            try:
                outcome.set_result(self._mirror.fill(folder))
            except Exception as error:
                outcome.set_result(self._explain(error))

        threading.Thread(target=download, name="download", daemon=True).start()
        while not wait([outcome], timeout=0.1).done:
            if self._stop.is_set():
                return "The server is stopping."
        return outcome.result()

    def _explain(self, error: Exception) -> str:
        if isinstance(error, StoreError):
            return str(error)
        cause = getattr(error, "strerror", None) or repr(error)
        return (
            f"Cannot keep a copy of {self._mirror.url}: {cause}. Check the temporary folder, "
            "which TMPDIR sets."
        )


def _scratch_folder(owner: object) -> Path:
    """It goes with its owner. What a killed server has left goes when the next one starts."""
    for held in Path(tempfile.gettempdir()).glob(f"{_SCRATCH_PREFIX}*/held"):
        with suppress(OSError), FileLock(held.with_name("lock"), timeout=0):
            shutil.rmtree(held.parent)
    folder = Path(tempfile.mkdtemp(prefix=_SCRATCH_PREFIX))
    lock = FileLock(folder / "lock", thread_local=False)
    lock.acquire()
    (folder / "held").touch()  # Until now, a free lock did not mean a dead server.
    weakref.finalize(owner, _remove, folder, lock)
    return folder


def _remove(folder: Path, lock: FileLock) -> None:
    lock.release()
    shutil.rmtree(folder, ignore_errors=True)
