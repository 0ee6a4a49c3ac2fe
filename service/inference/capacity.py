"""How many processes and threads work, and how many images the engine takes at once."""

import math
from dataclasses import dataclass
from typing import Self

from ...models.base import processes
from ...models.base.errors import SettingsError
from ...models.engines import available_cpus, warmed_sizes
from ...models.engines.devices import gpu_count, has_nvidia_device
from ...models.images.memory import default_budget, memory_limit
from ...models.predictor import Predictor
from ..base.settings import Settings

# Enough to feed the fastest GPU with photos.
_FRONT_ENDS_A_GPU = 16
# On a CPU the network takes most of the time, even a small one.
_CPUS_A_FRONT_END = 4
_MEMORY_A_FRONT_END = 512 * 2**20  # They then take a fifth of the memory at most.
_CPU_BATCH_SIZE = 32
# On a CPU, batching pays only while images are small. Past that it costs latency and memory.
_CPU_BATCH_PIXELS = 2**18


@dataclass(frozen=True)
class Capacity:
    workers: int  # threads, each of which decodes or scores
    engine_workers: int  # how many of them may be in the engine at once
    fixed_batch_size: int | None = None
    on_gpu: bool = False

    @classmethod
    def plan(cls, settings: Settings, *, on_gpu: bool, front_ends: int = 1) -> Self:
        """Of each front end. On a CPU, the engine's process bounds the calls of them all."""
        cpus = math.ceil(available_cpus() / front_ends) if on_gpu else available_cpus()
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
        return cls(workers, min(engine_workers, workers), settings.batch_size, on_gpu)

    def batch_size(self, predictor: Predictor) -> int:
        if self.fixed_batch_size:
            return self.fixed_batch_size
        _, height, width = predictor.preprocessing.shape
        if sizes := warmed_sizes(predictor.engine, height, width):
            return sizes[-1]
        return min(max(_CPU_BATCH_PIXELS // (height * width), 1), _CPU_BATCH_SIZE)


def front_end_count(settings: Settings) -> int:
    """1 means that there are no other processes at all."""
    devices = settings.device.split(",")
    count = settings.processes or max(_best_count(devices), min(len(devices), 2))
    if count > 1 and not processes.ARE_SUPPORTED:
        raise SettingsError("Several processes need Linux. Give --processes 1, and one --device.")
    if count == 1 and len(devices) > 1:
        raise SettingsError("Several devices need several processes. Leave --processes out.")
    return count


def _best_count(devices: list[str]) -> int:
    if not processes.ARE_SUPPORTED:
        return 1
    cpus, most = available_cpus(), memory_limit() // _MEMORY_A_FRONT_END
    if devices[0] == "cpu" or (devices == ["auto"] and not has_nvidia_device()):
        return min(math.ceil(cpus / _CPUS_A_FRONT_END), most)
    gpus = max(gpu_count(), 1) if devices == ["auto"] else len(devices)
    return min(cpus, _FRONT_ENDS_A_GPU * gpus, most)


def decode_bytes(settings: Settings) -> int:
    return settings.max_decode_bytes or default_budget().total


def uses_gpu(predictor: Predictor) -> bool:
    return str(predictor.engine.device).startswith("cuda")
