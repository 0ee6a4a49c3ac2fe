"""The parts that exist once for a server, wired together. No part knows this class."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager
from functools import partial

from ...models.base.processes import MemoryHandle
from ...models.images.memory import Budget
from ..base.heap import trim_own_heap
from ..base.settings import Settings
from ..base.state import announce_release, find_state_folder, keep_state_folder
from ..http.access import possible_owners
from ..http.drain import Drain
from ..inference.admission import Admission
from ..inference.capacity import Capacity, decode_bytes, uses_gpu
from ..inference.guards import Guards
from ..inference.scorer import Scorer
from ..jobs.manager import Jobs
from ..jobs.scoring import JobScorer
from ..monitoring.monitor import Monitor
from ..registry.catalog import Models
from ..registry.loader import Opener, opener


class Backend:
    def __init__(
        self,
        settings: Settings,
        *,
        open: Opener | None = None,
        admission: Admission | None = None,
        job_scorer: JobScorer | None = None,
        children: Callable[[], Iterable[int]] = tuple,
        guard_table: MemoryHandle | None = None,
    ) -> None:
        """Blocks until the models are loaded. The keywords are for a parent of other processes."""
        self.settings = settings
        self.models = models = Models(settings, open or opener(settings))
        admission = admission or Admission(settings)
        self.guards = Guards(find_state_folder(settings), settings.drift_burst, guard_table)
        self.guards.restore()
        # With jobs on, their store holds the folder.
        self._kept_folder = (
            None if settings.max_jobs or settings.state_dir else self.guards.state_folder
        )
        self.monitor = Monitor(
            settings, models, admission, self.guards, lambda: self.jobs.counts(), children
        )
        self.budget = Budget(decode_bytes(settings), after_large=trim_own_heap)
        capacity = Capacity.plan(settings, on_gpu=any(map(uses_gpu, models)))
        self.scorer = Scorer(
            settings, capacity, admission, models.health, self.monitor, self.budget, self.guards
        )
        self._scores_here = job_scorer is None
        owners = partial(possible_owners, settings)
        self.jobs = Jobs(settings, models, job_scorer or self.scorer, owners)
        self.drain = Drain()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        if self._scores_here:
            self.scorer.scheduler.start()
        keeper = self._kept_folder and asyncio.create_task(keep_state_folder(self.settings))
        try:
            async with self.models.watching(), self.jobs.running():
                yield
        finally:
            await self.scorer.scheduler.stop()
            await self.monitor.flagged.catch_up()
            if keeper:
                keeper.cancel()
                await asyncio.wait([keeper])

    def begin_drain(self) -> None:
        self.drain.has_begun = True
        self.jobs.begin_drain()
        if self._kept_folder:
            announce_release(self._kept_folder)

    def end_drain(self) -> None:
        self.scorer.scheduler.close()
        self.drain.end()
