"""The parts of a running service, which every transport shares."""

from collections.abc import Callable

from ..models.images.memory import Budget
from .admission import Admission
from .capacity import Capacity, uses_gpu
from .catalog import Models
from .heap import trim_own_heap
from .metrics import Metrics
from .scheduler import Observer, Scheduler
from .settings import Settings


class Core:
    def __init__(self, settings: Settings, models: Models) -> None:
        self.settings = settings
        self.models = models
        self.admission = Admission(settings.max_queue_images, settings.max_queue_bytes)
        self.metrics = Metrics(settings, self.admission, models)
        self.observers: list[Observer] = [self.metrics.observe]
        self.keep_originals = False  # whether observers get each live item's file
        self.scheduler = Scheduler(
            Capacity.plan(settings, on_gpu=any(map(uses_gpu, models))),
            max_pixels=settings.max_pixels,
            observers=self.observers,
            budget=Budget(settings.decode_limit, after_large=trim_own_heap),
            health=models.health,
        )
        # From the signal to stop onwards. Requests are still answered, but /readyz fails.
        self.draining = False
        self.on_drain: list[Callable[[], None]] = []  # called before the port closes

    def begin_drain(self) -> None:
        self.draining = True
        for callback in self.on_drain:
            callback()
