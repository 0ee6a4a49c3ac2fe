"""Tells a broken engine from a bad image, and reloads it. Safe to share between threads."""

import logging
import threading
import time
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from ...models.base.errors import BundleError
from ...models.base.machine import is_fatal_to_cuda
from ...models.bundle.load_check import expand, new_patterns
from ...models.predictor import Predictor
from ..base.errors import EngineDownError
from .loader import Opener

logger = logging.getLogger(__name__)

# An engine call or a reload that takes this long will never end.
HUNG_SECONDS = 300
# Nor will a call that takes so many times as long as recent ones, and at least so long.
_HUNG_FACTOR, _LEAST_HUNG_SECONDS = 20, 30
_FADING = 0.95  # of a slow batch's time, with each later batch
_LONGEST_TICK = 2  # seconds between two checks; more is taken for a pause of the machine
_LONGEST_PAUSE = 30  # seconds between two reloads


@dataclass
class _Outage:
    since: float = field(default_factory=time.monotonic)
    failed_reloads: int = 0
    retry_at: float = 0
    is_fatal: bool = False  # to the process, and so to every model


class Health:
    """Only the server's own test inputs can put an engine down, never a client's image."""

    def __init__(self) -> None:
        self.is_hung_elsewhere = False  # a call from another process of this server
        self._lock = threading.Lock()
        self._outages = weakref.WeakKeyDictionary[Predictor, _Outage]()
        # When each thread that is in an engine went in, and how long it may stay.
        self._calls: dict[int, tuple[float, float]] = {}
        self._seconds_an_image = weakref.WeakKeyDictionary[Predictor, float]()
        self._awake, self._checked_at, self._was_hung = 0.0, time.monotonic(), False

    def is_down(self, predictor: Predictor) -> bool:
        return predictor in self._outages

    def is_lost(self, predictor: Predictor) -> bool:
        """Whether it is down, and a reload has not helped; or the process has lost its GPU."""
        with self._lock:
            if any(outage.is_fatal for outage in self._outages.values()):
                return True
        outage = self._outages.get(predictor)
        return outage is not None and (
            outage.failed_reloads > 0 or time.monotonic() - outage.since > HUNG_SECONDS
        )

    def is_hung(self) -> bool:
        """Ask at least once a second, since a longer gap is taken for a pause of the machine."""
        with self._lock:
            now, calls = self._now(), self._calls.values()
            waited = max((now - began for began, _ in calls), default=0)
            # A call may wait behind any other.
            is_hung = waited > min(max((limit for _, limit in calls), default=0), HUNG_SECONDS)
            is_news, self._was_hung = is_hung and not self._was_hung, is_hung
        if is_news:
            logger.error("An engine hangs: a call has not returned for %.0f s.", waited)
        return is_hung or self.is_hung_elsewhere

    @contextmanager
    def engine_call(self, predictor: Predictor, images: int) -> Iterator[None]:
        thread, paces = threading.get_ident(), self._seconds_an_image
        with self._lock:
            # By the slowest model, since they share the device. A first call may be a slow one.
            expected = images * max(paces.values()) if predictor in paces else HUNG_SECONDS
            self._calls[thread] = self._now(), max(_HUNG_FACTOR * expected, _LEAST_HUNG_SECONDS)
        try:
            yield
        finally:
            with self._lock:
                began, limit = self._calls.pop(thread)
                # One that was taken for hung counts too, in case the machine has become slower.
                if (took := self._now() - began) > limit or not self.is_down(predictor):
                    paces[predictor] = max(took / images, _FADING * paces.get(predictor, 0))

    def _now(self) -> float:
        """A clock that all but stands still while the process does."""
        before, self._checked_at = self._checked_at, time.monotonic()
        self._awake += min(self._checked_at - before, _LONGEST_TICK)
        return self._awake

    def examine(self, predictor: Predictor) -> bool:
        """Test an engine that has given cause for doubt. Gives whether it works."""
        if self.is_down(predictor):
            return False
        if _scores_a_pattern(predictor):  # The full test is too dear to run for each bad image.
            return True
        try:
            predictor.warm_up()
        except Exception:
            with self._lock:
                is_news = not self.is_down(predictor)
                self._outages.setdefault(predictor, _Outage())
            if is_news:
                logger.exception("Model %s: %s", predictor.name, EngineDownError(predictor))
            return False
        return True

    def due(self) -> list[Predictor]:
        """Those that are down, and whose next reload it is time for."""
        with self._lock:
            outages = list(self._outages.items())
        return [predictor for predictor, outage in outages if outage.retry_at <= time.monotonic()]

    def repair(self, serving: Iterable[Predictor], open: Opener) -> None:
        """Blocks while it loads. For one thread only."""
        for predictor in serving:  # They share a device, and an idle one would not notice.
            self.examine(predictor)
        for predictor in self.due():
            try:
                _reload(predictor, open)
            except Exception as error:
                outage = self._outages[predictor]
                if not outage.failed_reloads:
                    logger.error("Model %s: reloading did not help. %s", predictor.name, error)
                pause = min(2**outage.failed_reloads, _LONGEST_PAUSE)
                outage.retry_at = time.monotonic() + pause
                outage.failed_reloads += 1
                outage.is_fatal = is_fatal_to_cuda(error)
            else:
                with self._lock:
                    del self._outages[predictor]
                logger.info("Model %s: %s works again", predictor.name, predictor.version)


def _scores_a_pattern(predictor: Predictor) -> bool:
    preprocessing = predictor.preprocessing
    channels, height, width = preprocessing.shape
    with suppress(Exception):
        pixels = preprocessing.normalise(expand(new_patterns(channels)[:1], height, width))
        return bool(predictor.score(pixels).finite.all())
    return False


def _reload(predictor: Predictor, open: Opener) -> None:
    """In place, so that the jobs and pins that hold the predictor get the new engine too."""
    with suppress(Exception):  # The fault may have passed.
        predictor.warm_up()
        return
    old = predictor.engine
    # Not "auto", which would quietly move a GPU's load to the CPU.
    fresh = open(predictor.folder, device=old.device, engine=old.name)
    if fresh.version != predictor.version:
        raise BundleError(f"{predictor.folder} holds another version now.")
    predictor.engine = fresh.engine
