"""All cores for a call that has the machine to itself, and one core each for calls that overlap.

The first halves a lone image's latency. The second gives a sixth more throughput.
"""

import threading

from ..arrays import Activations, Floats
from .base import Engine


class AdaptiveEngine:
    def __init__(self, one_core: Engine, all_cores: Engine) -> None:
        self.name, self.device, self.precision = one_core.name, one_core.device, one_core.precision
        self._one_core, self._all_cores = one_core, all_cores
        self._lock = threading.Lock()
        self._running = 0
        # Under load, a call often starts while the other threads decode. So it counts as alone
        # only if the call before it was alone too.
        self._has_overlapped = False

    def run(self, pixels: Floats) -> Activations:
        with self._lock:
            is_alone = not (self._running or self._has_overlapped)
            self._has_overlapped = self._running > 0
            self._running += 1
        try:
            return (self._all_cores if is_alone else self._one_core).run(pixels)
        finally:
            with self._lock:
                self._running -= 1
