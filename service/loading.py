"""Loads one model's bundles, and gives the memory of retired ones back. For one thread only."""

import ctypes
import gc
import logging
import sys
import threading
import time
import weakref
from typing import NamedTuple

from ..models.errors import BundleError, LaplaceServeError
from ..models.predictor import Predictor
from ..models.repository import Shelf, Stored, read_stored
from .settings import Settings

logger = logging.getLogger(__name__)

# A bundle that failed is not read again until its files change, or until this has passed:
# the cause may have been the network or a lack of memory.
_RETRY_SECONDS = 300

_has_garbage = threading.Event()


class StillChangingError(BundleError):
    """The files changed while they were read, so a failure says nothing about them."""


class _Failure(NamedTuple):
    message: str
    retry_at: float


class Loader:
    def __init__(self, name: str, settings: Settings) -> None:
        self.successes = self.failures = 0
        self.is_quiet = False  # while the caller reports failures itself
        self._name, self._settings = name, settings
        # A version that a request or a job still holds is never loaded a second time.
        self._alive = weakref.WeakValueDictionary[str, Predictor]()
        self._failed: dict[Stored, _Failure] = {}

    def load(self, stored: Stored) -> Predictor:
        """Checked and warmed. Raises BundleError."""
        if predictor := self._alive.get(stored.version or ""):
            return predictor
        earlier = self._failed.get(stored)
        if earlier and time.monotonic() < earlier.retry_at:
            raise BundleError(earlier.message)
        outcome = self._open(stored)
        _has_garbage.set()
        if read_stored(stored.folder) != stored:
            raise StillChangingError(f"{stored.folder} is still being written. Retry in a moment.")
        if isinstance(outcome, str):
            self._failed[stored] = _Failure(outcome, time.monotonic() + _RETRY_SECONDS)
            if not earlier or earlier.message != outcome:
                self.report(outcome)
            raise BundleError(outcome)
        outcome.name = self._name
        self._alive[outcome.version] = outcome
        weakref.finalize(outcome, _has_garbage.set)
        self.successes += 1
        return outcome

    def report(self, message: str) -> None:
        self.failures += 1
        if not self.is_quiet:
            logger.error("Model %s: %s", self._name, message)

    def forget_failures(self, shelf: Shelf) -> None:
        """Of the folders that have since changed or gone."""
        self._failed = {each: why for each, why in self._failed.items() if each in shelf.bundles}

    def _open(self, stored: Stored) -> Predictor | str:
        """The error comes as text, since its traceback would hold the bundle's bytes."""
        settings = self._settings
        try:
            predictor = Predictor.load(
                stored.folder,
                device=settings.device,
                engine=settings.engine,
                threads=settings.engine_threads,
            )
            predictor.warm_up()
        except BundleError as error:
            return str(error)
        except LaplaceServeError as error:
            return f"The bundle {stored.folder} does not load. {error}"
        except Exception as error:  # Engines raise what they like, and the others must go on.
            logger.debug("Loading %s failed", stored.folder, exc_info=True)
            return f"The bundle {stored.folder} does not run: {type(error).__name__}: {error}"
        return predictor


def release_memory() -> None:
    """Does nothing unless a bundle has been read or freed since the last call."""
    if not _has_garbage.is_set():
        return
    _has_garbage.clear()
    gc.collect()
    # glibc would keep what was freed, and a container's limit counts that too.
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
