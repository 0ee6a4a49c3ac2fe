"""The parts that exist once for a server, wired together. No part knows this class."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

from ..base.settings import Settings
from ..http.access import possible_owners
from ..http.drain import Drain
from ..inference.admission import Admission
from ..inference.capacity import Capacity, uses_gpu
from ..inference.scorer import Scorer
from ..jobs.manager import Jobs
from ..monitoring.monitor import Monitor
from ..registry.catalog import Models
from ..registry.loader import opener


class Backend:
    def __init__(self, settings: Settings) -> None:
        """Blocks until the models are loaded."""
        self.settings = settings
        self.models = models = Models(settings, opener(settings))
        admission = Admission(settings.max_queue_images, settings.max_queue_bytes)
        self.monitor = Monitor(settings, models, admission, lambda: self.jobs.counts())
        capacity = Capacity.plan(settings, on_gpu=any(map(uses_gpu, models)))
        self.scorer = Scorer(settings, capacity, admission, models.health, self.monitor)
        self.jobs = Jobs(settings, models, self.scorer, partial(possible_owners, settings))
        self.drain = Drain()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        self.scorer.scheduler.start()
        try:
            async with self.models.watching(), self.jobs.running():
                yield
        finally:
            await self.scorer.scheduler.stop()
            await self.monitor.flagged.catch_up()

    def begin_drain(self) -> None:
        self.drain.has_begun = True
        self.jobs.begin_drain()

    def end_drain(self) -> None:
        self.scorer.scheduler.close()
        self.drain.end()
