"""The parent of a server of several processes. docs/architecture.md has the picture.

It keeps all that exists once, keeps the front ends and engine processes running, hands each
connection to a front end, and shares a job's images among them.
"""

import asyncio
import itertools
import logging
import math
import socket
import time
from collections.abc import Callable
from contextlib import suppress

from ...models.base.errors import SettingsError
from ...models.base.processes import SharedMemory
from ...models.predictor import Predictor
from ..base.errors import ShuttingDownError
from ..base.settings import Settings
from ..inference.guards import TABLE_BYTES
from ..inference.items import Options, Outcome
from ..inference.scheduler import Capacity, uses_gpu
from ..inference.scorer import Admission, Image
from ..registry.catalog import Route
from .app import Backend, build_app
from .engines import Engines, remote_engine
from .front_end import Assignment, Counters, FrontEnd, FrontEndLink

logger = logging.getLogger(__name__)

_PAUSE_SECONDS = 0.005
_CHECK_SECONDS = 0.05
_STUCK_SECONDS = 60  # with no heartbeat
_RESTART_SECONDS = 1  # after a front end that did not even start
_REPORT_SECONDS = 2  # A front end that is stuck must not hold up /metrics.
_JOB_IMAGES = 32  # for one front end at a time


class Supervisor:
    def __init__(self, settings: Settings, count: int, listener: socket.socket) -> None:
        """Blocks until the models are loaded."""
        self._count, self._listener = count, listener
        self._memory = SharedMemory(Counters.size(count))
        self._guard_table = SharedMemory(TABLE_BYTES)
        self._counters = Counters(self._memory.buffer, count)
        self._links: dict[int, FrontEndLink] = {}
        self._has_started = self._is_stopping = False
        self._models_seen: object = None
        self._turns = itertools.count()
        self.engines = Engines(settings)
        self.backend = Backend(
            settings,
            open=self.engines.open,
            admission=Admission(settings, self._counters.queue, count),
            job_scorer=self,
            children=self._pids,
            guard_table=self._guard_table.handle,
        )
        self.app = build_app(self.backend)

    async def start(self, grpc_address: str | None) -> None:
        """Returns once all front ends take connections."""
        settings, on_gpu = self.backend.settings, any(map(uses_gpu, self.backend.models))
        assignment = Assignment(
            settings,
            self._count,
            Capacity.plan(settings, on_gpu=on_gpu, front_ends=self._count),
            self._memory.handle,
            self._guard_table.handle,
            self.backend.guards.state_folder,
            grpc_address,
        )
        self._keepers = [
            asyncio.create_task(self._keep_running(assignment, row)) for row in range(self._count)
        ]
        while len(self._ready()) < self._count:
            for keeper in self._keepers:
                if keeper.done():
                    keeper.result()
            await asyncio.sleep(_PAUSE_SECONDS)
        self._has_started = True
        self._accepting = asyncio.create_task(self._keep_accepting())
        self._watching = asyncio.create_task(self._keep_watching())

    async def stop(self, is_out_of_time: Callable[[], bool]) -> None:
        """Close the port. Returns once the front ends have answered their requests and ended."""
        self._is_stopping = True
        self._accepting.cancel()
        await asyncio.wait([self._accepting])
        self._listener.close()
        while not (is_out_of_time() or all(keeper.done() for keeper in self._keepers)):
            await asyncio.sleep(_PAUSE_SECONDS)
        for link in self._links.values():
            link.child.process.kill()
        await asyncio.wait(self._keepers)
        self._watching.cancel()

    def generation(self) -> int:
        """The number that tells front ends of a change. Raises it if the models have changed."""
        models, is_down = self.backend.models, self.backend.models.health.is_down
        seen = (
            [(each.name, each.candidate and each.candidate.share) for each in models.rollouts()],
            [(each.name, each.version) for each in (*models, *models.candidates())],
            {
                (each.name, each.version): (remote_engine(each).placement, is_down(each))
                for each in models.predictors()
            },
        )
        if seen != self._models_seen:
            self._models_seen = seen
            self._counters.generation[0] += 1
        return self._counters.generation[0]

    async def gather_reports(self) -> None:
        reports = [link.channel.call(FrontEnd.report) for link in self._ready()]
        with suppress(TimeoutError):
            async with asyncio.timeout(_REPORT_SECONDS):
                await asyncio.gather(*reports, return_exceptions=True)

    def _ready(self) -> list[FrontEndLink]:
        return [link for link in self._links.values() if link.is_ready]

    def _pids(self) -> list[int]:
        return self.engines.pids() + [link.child.process.pid for link in self._links.values()]

    async def _keep_running(self, assignment: Assignment, row: int) -> None:
        while not self._is_stopping:
            started = time.monotonic()
            try:
                link = self._links[row] = FrontEndLink(self, assignment, row)
            except OSError as error:
                fault = f"A front end could not be started: {error.strerror}."
            else:
                await link.serve()
                fault = f"A front end ended with status {link.child.process.returncode}."
            self._counters.closed_connections[row] = 0
            Admission(assignment.settings, self._counters.queue, row).clear()
            if not self._has_started:
                self._is_stopping = True
                raise SettingsError(f"{fault} Give the server more memory, or fewer --processes.")
            if not self._is_stopping:
                logger.error("%s Starting another.", fault)
                await asyncio.sleep(started + _RESTART_SECONDS - time.monotonic())

    async def _keep_accepting(self) -> None:
        closed = self._counters.closed_connections

        def load(link: FrontEndLink) -> tuple[int, int]:
            return link.connections_handed - closed[link.row], link.connections_handed

        while True:
            try:
                connection, _ = await asyncio.get_running_loop().sock_accept(self._listener)
            except OSError:  # There is no file descriptor for it, or its client has left.
                await asyncio.sleep(_PAUSE_SECONDS)
                continue
            with connection:
                while not any(
                    link.hand_over(connection) for link in sorted(self._ready(), key=load)
                ):
                    await asyncio.sleep(_PAUSE_SECONDS)

    async def _keep_watching(self) -> None:
        models, drain = self.backend.models, self.backend.drain
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            self.generation()
            # It lasts if the kill does not end the engine, as in a GPU's driver.
            models.health.is_hung_elsewhere = any(link.is_hung for link in self._ready())
            if self.engines.have_died():  # An idle server must learn of it too.
                asyncio.get_running_loop().run_in_executor(None, models.examine_all)
            for link in self._ready():
                if drain.has_begun:
                    is_closed = self._accepting.done()
                    link.channel.notify(FrontEnd.follow_drain, is_closed, drain.has_ended)
                link.missed_checks += 1
                if link.missed_checks > _STUCK_SECONDS / _CHECK_SECONDS:
                    link.child.process.kill()

    # The jobs' scorer. Their images are decoded in the front ends, and so on all cores.

    def chunk_size(self, predictor: Predictor) -> int:
        return min(_JOB_IMAGES * self._count, 512)

    async def score(self, images: list[Image], route: Route, options: Options) -> list[Outcome]:
        """Raises PeerGoneError if a front end dies meanwhile."""
        while not (ready := self._ready()) and not self._is_stopping:
            await asyncio.sleep(_PAUSE_SECONDS)
        if self._is_stopping:
            return [ShuttingDownError() for _ in images]

        async def score_part(part: list[Image]) -> list[Outcome]:
            link = ready[next(self._turns) % len(ready)]
            return await link.channel.call(
                FrontEnd.score, link.lease(route.predictor), part, options
            )

        step = math.ceil(len(images) / self._count)
        parts = (images[start : start + step] for start in range(0, len(images), step))
        return list(itertools.chain(*await asyncio.gather(*map(score_part, parts))))
