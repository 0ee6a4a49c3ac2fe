"""How many threads work, and how many images the engine takes at once."""

from dataclasses import dataclass
from typing import Self

from ...models.engines import available_cpus, warmed_sizes
from ...models.predictor import Predictor
from ..base.settings import Settings

_CPU_BATCH_SIZE = 32
# On a CPU, batching pays only while images are small. Past that it costs latency and memory.
_CPU_BATCH_PIXELS = 2**18


@dataclass(frozen=True)
class Capacity:
    workers: int  # threads, each of which decodes or scores
    engine_workers: int  # how many of them may be in the engine at once
    fixed_batch_size: int | None = None

    @classmethod
    def plan(cls, settings: Settings, *, on_gpu: bool) -> Self:
        cpus = available_cpus()
        # On a GPU, one batch runs while others are copied or in the head. For a thousand classes,
        # the head costs about a tenth of decoding a photo, so it gets a share of the CPUs.
        engine_workers = settings.engine_workers or (
            max(cpus // 4, 2) if on_gpu else max(cpus // (settings.engine_threads or 1), 1)
        )
        # A thread that waits for a GPU leaves its CPU free, so there decoding has all of them.
        # Otherwise at least two, so that one slow image does not stop all the others.
        workers = settings.workers or (
            cpus + engine_workers if on_gpu else max(cpus, engine_workers, 2)
        )
        return cls(workers, min(engine_workers, workers), settings.batch_size)

    def batch_size(self, predictor: Predictor) -> int:
        if self.fixed_batch_size:
            return self.fixed_batch_size
        _, height, width = predictor.preprocessing.shape
        if sizes := warmed_sizes(predictor.engine, height, width):
            return sizes[-1]
        return min(max(_CPU_BATCH_PIXELS // (height * width), 1), _CPU_BATCH_SIZE)


def uses_gpu(predictor: Predictor) -> bool:
    return str(predictor.engine.device).startswith("cuda")
