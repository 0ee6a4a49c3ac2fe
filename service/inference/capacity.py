"""How much the server takes on at once: processes, threads, batches, and waiting requests."""

import math
from array import array
from dataclasses import dataclass
from typing import Self

from ...models.base import processes
from ...models.base.errors import SettingsError
from ...models.base.machine import available_cpus, gpu_count, has_nvidia_device, memory_limit
from ...models.engines import warmed_sizes
from ...models.images.memory import DEFAULT_BUDGET
from ...models.predictor import Predictor
from ..base.errors import OverloadedError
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
        """The threads of one front end. On a CPU, the engine's process bounds all their calls."""
        cpus = math.ceil(available_cpus() / front_ends) if on_gpu else available_cpus()
        # On a GPU, one batch runs while others are copied or in the head. For a thousand classes,
        # the head costs about a tenth of decoding a photo, so it gets a share of the CPUs.
        engine_workers = (
            max(cpus // 4, 2) if on_gpu else max(cpus // (settings.engine_threads or 1), 1)
        )
        # A thread that waits for a GPU leaves its CPU free, so there decoding has all of them.
        # Otherwise at least two, so that one slow image does not stop all the others.
        workers = settings.workers or (cpus + engine_workers if on_gpu else max(cpus, 2))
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
    return settings.max_decode_bytes or DEFAULT_BUDGET.total


def uses_gpu(predictor: Predictor) -> bool:
    return str(predictor.engine.device).startswith("cuda")


class Admission:
    """The bound on what live requests may hold at once. Used from the event loop only."""

    def __init__(self, settings: Settings, table: memoryview | None = None, row: int = 0) -> None:
        """Processes share a `table` of images and bytes, in which each writes only its own row."""
        self.max_images, self.max_bytes = settings.max_queue_images, settings.max_queue_bytes
        table = table or memoryview(array("q", [0, 0]))
        self._images, self._sizes, self._row = table[0::2], table[1::2], row

    @property
    def images(self) -> int:
        return sum(self._images)

    @property
    def size(self) -> int:
        """In bytes."""
        return sum(self._sizes)

    def ticket(self) -> "Ticket":
        """A request's empty share. Refused at once when not one more image fits."""
        self.check(images=1)
        return Ticket(self)

    def check(self, *, images: int = 0, size: int = 0) -> None:
        if self.images + images > self.max_images or self.size + size > self.max_bytes:
            raise self.refusal()

    def refusal(self) -> OverloadedError:
        return OverloadedError(
            f"The server is at capacity, with {self.images} images and {self.size} bytes "
            "in its queue. Retry in a moment, or send fewer requests at a time."
        )

    def add(self, images: int, size: int) -> None:
        self._images[self._row] += images
        self._sizes[self._row] += size

    def clear(self) -> None:
        """For the row of a process that has died."""
        self._images[self._row] = self._sizes[self._row] = 0


@dataclass(slots=True)
class Ticket:
    """What one request holds, all of which is given back when its `with` block ends."""

    admission: Admission
    images: int = 0
    size: int = 0

    def take(self, *, images: int = 0, size: int = 0) -> None:
        # Added before the check, so that two processes cannot both take the last place.
        admission = self.admission
        admission.add(images, size)
        if (images and admission.images > admission.max_images) or (
            size and admission.size > admission.max_bytes
        ):
            admission.add(-images, -size)
            raise admission.refusal()
        self.images += images
        self.size += size

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.admission.add(-self.images, -self.size)
        self.images = self.size = 0
