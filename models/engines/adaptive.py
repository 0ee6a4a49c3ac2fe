"""All cores for a call that has the machine to itself, and one core each for calls that overlap.

The first halves a lone image's latency. The second gives a sixth more throughput.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from ..base.arrays import Activations, Floats
from .base import Engine
from .int8 import Int8Engine
from .one_by_one import OneByOneEngine


class _OverlapTracker:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._running = 0
        self._has_overlapped = False

    @contextmanager
    def join(self) -> Iterator[bool]:
        """Gives whether this call is alone."""
        with self._lock:
            # Under load, a call often starts while the other threads decode. So the call before
            # it must have started alone too.
            is_alone = not (self._running or self._has_overlapped)
            self._has_overlapped = self._running > 0
            self._running += 1
        try:
            yield is_alone
        finally:
            with self._lock:
                self._running -= 1


_tracker = _OverlapTracker()  # of all models, since they share the cores


class AdaptiveEngine:
    def __init__(self, one_core: Engine, all_cores: Engine) -> None:
        self.name, self.device, self.precision = one_core.name, one_core.device, one_core.precision
        self.one_core, self.all_cores = one_core, all_cores

    def run(self, pixels: Floats) -> Activations:
        with _tracker.join() as is_alone:
            return (self.all_cores if is_alone else self.one_core).run(pixels)


def inner_engines(engine: Engine) -> list[Engine]:
    """Each engine that may answer for this one."""
    if isinstance(engine, OneByOneEngine):
        engine = engine.batched  # The reference inputs were recorded in whole batches.
    engines = (
        [engine.one_core, engine.all_cores] if isinstance(engine, AdaptiveEngine) else [engine]
    )
    # An int8 graph has a check of its own, when it is opened.
    return [each.exact if isinstance(each, Int8Engine) else each for each in engines]
