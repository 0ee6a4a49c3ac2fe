"""Loads one model's bundles, and gives the memory of retired ones back. For one thread only."""

import gc
import logging
import threading
import time
import weakref
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

from ...models.base.errors import BundleError, LaplaceServeError, raise_if_out_of_resources
from ...models.bundle.bundle import read_bundle
from ...models.bundle.repository import BundleFolder, ModelFolder, read_bundle_folder
from ...models.predictor import Predictor
from ..base.heap import trim_heap
from ..base.settings import Settings
from .source import Source

logger = logging.getLogger(__name__)

# A bundle that failed is not read again until its files change, or until this has passed:
# the cause may have been the network or a lack of memory.
_RETRY_SECONDS = 300

_has_garbage = threading.Event()
_Read = TypeVar("_Read")

# From a bundle's folder to a predictor that is checked and warmed.
Opener = Callable[..., Predictor]


def opener(settings: Settings) -> Opener:
    """The one way in which the server opens a bundle."""
    return partial(
        Predictor.load,
        device=settings.device,
        engine=settings.engine,
        threads=settings.threads_a_call,
        precision=settings.precision,
    )


class StillChangingError(BundleError):
    """The files changed while they were read, so a failure says nothing about them."""


class _Failure(NamedTuple):
    message: str
    retry_at: float


class Loader:
    def __init__(self, name: str, open: Opener, source: Source) -> None:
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

    def load(self, stored: BundleFolder) -> Predictor:
        """Checked and warmed. Raises BundleError."""
        stored = self._fetch(stored)
        if predictor := self.in_memory(stored.version or ""):
            return predictor
        predictor = self._attempt(stored, self._open)
        predictor.name = self._name
        self._alive[predictor.version] = predictor
        weakref.finalize(predictor, _has_garbage.set)
        self.successes += 1
        return predictor

    def check(self, stored: BundleFolder) -> None:
        """Raises BundleError unless the files are whole. Reads them only if they have changed."""
        stored = self._fetch(stored)
        if stored not in self._whole:
            self._attempt(stored, read_bundle)

    def report(self, message: str) -> None:
        self.failures += 1
        if not self.is_quiet:
            logger.error("Model %s: %s", self._name, self._source.named(message))

    def forget_changed(self, listing: ModelFolder) -> None:
        """Drop the verdicts on folders that have since changed or gone."""
        there = {*listing.bundles, listing.candidate_bundle}
        self._failed = {each: why for each, why in self._failed.items() if each in there}
        self._whole &= there

    def _fetch(self, stored: BundleFolder) -> BundleFolder:
        fetched = self._source.fetch(stored)
        if fetched is None or fetched.version != stored.version:
            raise StillChangingError(f"{stored.folder} is still being written. Retry in a moment.")
        return fetched

    def _attempt(self, stored: BundleFolder, read: Callable[[Path], _Read]) -> _Read:
        earlier = self._failed.get(stored)
        if earlier and time.monotonic() < earlier.retry_at:
            raise BundleError(earlier.message)
        outcome = _outcome(read, stored.folder)
        _has_garbage.set()
        if read_bundle_folder(stored.folder) != stored:
            raise StillChangingError(f"{stored.folder} is still being written. Retry in a moment.")
        if isinstance(outcome, str):
            self._failed[stored] = _Failure(outcome, time.monotonic() + _RETRY_SECONDS)
            if not earlier or earlier.message != outcome:
                self.report(outcome)
            raise BundleError(outcome)
        self._whole.add(stored)
        return outcome


def _outcome(read: Callable[[Path], _Read], folder: Path) -> _Read | str:
    """The error comes as text, since its traceback would hold the bundle's bytes."""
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


def release_memory() -> None:
    """Does nothing unless a bundle has been read or freed since the last call."""
    if not _has_garbage.is_set():
        return
    _has_garbage.clear()
    gc.collect()
    trim_heap()
