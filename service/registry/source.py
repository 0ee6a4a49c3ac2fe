"""Where the served bundles come from: a folder, or a copy that follows an object store."""

import logging
import shutil
import tempfile
import threading
import time
import weakref
from collections.abc import Iterator, Set
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from ...models.bundle.mirror import Mirror
from ...models.bundle.repository import BundleFolder, read_bundle_folder
from ...models.io.stores import StoreError, url_of
from ..base.settings import Settings

logger = logging.getLogger(__name__)

_SCRATCH_PREFIX = "laplace-serve-store-"
_KEEP_SECONDS = 600  # A retired version's files stay this long, for a quick way back.
_RETRY_SECONDS = 15  # after a download has failed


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
        self._failed: dict[Path, tuple[str, float]] = {}  # why, and when to try again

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
                self._failed[folder] = cause, time.monotonic() + _RETRY_SECONDS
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


def open_source(settings: Settings) -> Source:
    url = url_of(settings.bundle)
    return StoreSource(url, settings.poll_interval) if url else Source(settings.bundle)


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
