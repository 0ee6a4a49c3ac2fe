"""How many threads work, and how many images the engine takes at once."""

from dataclasses import dataclass
from typing import Self

from ..models.engines import available_cpus
from ..models.predictor import Predictor
from .settings import Settings

_GPU_BATCH_SIZE = 64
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
        # On a GPU, one batch runs while the head of another is computed.
        engine_workers = settings.engine_workers or (
            2 if on_gpu else max(cpus // settings.engine_threads, 1)
        )
        # At least two, so that one slow image does not stop all the others.
        workers = settings.workers or max(cpus, engine_workers, 2)
        return cls(workers, min(engine_workers, workers), settings.batch_size)

    def batch_size(self, predictor: Predictor) -> int:
        if self.fixed_batch_size:
            return self.fixed_batch_size
        if uses_gpu(predictor):
            return _GPU_BATCH_SIZE
        _, height, width = predictor.preprocessing.shape
        return min(max(_CPU_BATCH_PIXELS // (height * width), 1), _CPU_BATCH_SIZE)


def uses_gpu(predictor: Predictor) -> bool:
    return str(predictor.engine.device).startswith("cuda")
