"""The ceiling: ONNX Runtime on the whole network, with no decoding, head or HTTP."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice
from typing import NamedTuple

import numpy as np

from laplace_serve.models.base.machine import available_cpus

from .networks import Network
from .plain import Plain


class Layout(NamedTuple):
    calls: int  # at once
    threads: int  # of each call
    batch: int


class BareEngine:
    def __init__(self, network: Network) -> None:
        self._plain = Plain(network.folder)
        self._files = [file.read_bytes() for file in network.labels]
        self._pixels = np.stack([self._plain.decode(data) for data in self._files[:64]])
        self._forward = {threads: self._plain.onnx(threads) for threads in {1, available_cpus()}}

    def best_layout(self, seconds: float = 1) -> Layout:
        cpus = available_cpus()
        batches = (1, 4, 16, 32) if self._pixels.shape[-1] <= 64 else (1, 2, 8)
        layouts = [Layout(cpus, 1, batch) for batch in batches]
        layouts += [Layout(1, cpus, batch) for batch in (1, batches[-1])]
        # Twice, so that one disturbance does not lower the ceiling.
        return max((self.rate(layout, seconds), layout) for layout in 2 * layouts)[1]

    def rate(self, layout: Layout, seconds: float) -> float:
        """Images a second."""
        forward = self._forward[layout.threads]
        batches = np.split(self._pixels, len(self._pixels) // layout.batch)

        def one_caller(first: int) -> float:
            remaining = islice(cycle(batches), first, None)
            forward(next(remaining))
            began, count = time.perf_counter(), 0
            while (elapsed := time.perf_counter() - began) < seconds:
                count += len(forward(next(remaining)))
            return count / elapsed

        with ThreadPoolExecutor(layout.calls) as pool:
            return sum(pool.map(one_caller, range(layout.calls)))

    def one_image_seconds(self, seconds: float) -> float:
        """The median time to decode a file and run the network on all cores."""
        forward, files, times = self._forward[available_cpus()], cycle(self._files), []
        while sum(times) < seconds:
            began = time.perf_counter()
            forward(self._plain.decode(next(files))[None])
            times.append(time.perf_counter() - began)
        return statistics.median(times)
