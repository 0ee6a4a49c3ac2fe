"""The parent process. It keeps the front ends running, and hands each connection to one of them."""

import asyncio
import itertools
import logging
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from ....models.base.errors import SettingsError
from ....models.base.processes import SharedMemory
from ...base.settings import Settings
from ...inference.admission import Admission
from ...inference.capacity import Capacity, uses_gpu
from ...inference.guards import TABLE_BYTES
from ...registry.catalog import Models
from ..app import build_app
from ..backend import Backend
from ..grpc_port import GrpcPort
from ..server import Server
from .channel import PeerGoneError
from .engines import Engines
from .front_end import Assignment
from .front_end_link import FrontEndLink, Parent
from .job_scorer import SpreadScorer
from .remote_engine import RemoteEngine
from .shared import Counters

logger = logging.getLogger(__name__)

_PAUSE_SECONDS = 0.005
_LOOK_SECONDS = 0.05
_STUCK_SECONDS = 60  # with no heartbeat
_RESTART_SECONDS = 1  # after a front end that did not even start
_REPORT_SECONDS = 2  # A front end that is stuck must not hold up /metrics.


class Supervisor(Server):
    def __init__(
        self,
        settings: Settings,
        count: int,
        listener: socket.socket,
        on_ready: Callable[[Backend], None],
        grpc_port: GrpcPort | None,
    ) -> None:
        """Blocks until the models are loaded."""
        self._count, self._listener = count, listener
        self._memory = SharedMemory(Counters.size(count))
        self._counters = Counters(self._memory.buffer, count)
        self._guard_table = SharedMemory(TABLE_BYTES)
        self._links: dict[int, FrontEndLink] = {}
        self._turns = itertools.count()
        self._models_seen: object = None
        self._engines = Engines(settings)
        backend = Backend(
            settings,
            open=self._engines.open,
            admission=Admission(settings, self._counters.queue, count),
            job_scorer=SpreadScorer(count, self._next_front_end),
            children=self._pids,
            guard_table=self._guard_table.handle,
        )
        app = build_app(backend)
        self._parent = Parent(backend, app, self._engines, self._generation, self._gather_reports)
        self._capacity = Capacity.plan(
            settings, on_gpu=any(map(uses_gpu, backend.models)), front_ends=count
        )
        super().__init__(backend, app, on_ready, grpc_port)

    async def open_port(self) -> None:
        if self._grpc_port:
            self._grpc_port.share()
        self._keepers = [asyncio.create_task(self._keep_running(row)) for row in range(self._count)]
        while len(self._ready()) < self._count:
            for keeper in self._keepers:
                if keeper.done():
                    keeper.result()
            await asyncio.sleep(_PAUSE_SECONDS)
        self._accepting = asyncio.create_task(self._keep_accepting())
        self._watching = asyncio.create_task(self._keep_watching())

    async def close_port(self) -> None:
        self._accepting.cancel()
        await asyncio.wait([self._accepting])
        self._listener.close()
        while not (self.force_exit or all(keeper.done() for keeper in self._keepers)):
            await asyncio.sleep(_PAUSE_SECONDS)
            if self.is_out_of_time():
                break
        for link in self._links.values():
            link.child.process.kill()
        await asyncio.wait(self._keepers)
        self._watching.cancel()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await super().shutdown(sockets)  # A job may be loading its bundle until this ends.
        self._engines.kill(for_good=True)

    def _ready(self) -> list[tuple[int, FrontEndLink]]:
        return [(row, link) for row, link in self._links.items() if link.is_ready]

    def _pids(self) -> list[int]:
        return self._engines.pids() + [link.child.process.pid for link in self._links.values()]

    async def _keep_running(self, row: int) -> None:
        settings, memory = self._backend.settings, self._memory.handle
        grpc = self._grpc_port.address if self._grpc_port else None
        guards = self._guard_table.handle, self._backend.guards.state_folder
        assign = partial(
            Assignment, settings, self._capacity, memory, *guards, row, self._count, grpc
        )
        while not self.should_exit:
            started = asyncio.get_running_loop().time()
            try:
                link = self._links[row] = FrontEndLink(self._parent, assign)
            except OSError as error:
                fault = f"A front end could not be started: {error.strerror}."
            else:
                await link.serve()
                fault = f"A front end ended with status {link.child.process.returncode}."
            self._counters.closed_connections[row] = 0
            Admission(settings, self._counters.queue, row).clear()
            if not self.is_serving:
                raise SettingsError(f"{fault} Give the server more memory, or fewer --processes.")
            if not self.should_exit:
                logger.error("%s Starting another.", fault)
                await asyncio.sleep(started + _RESTART_SECONDS - asyncio.get_running_loop().time())

    async def _keep_accepting(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            try:
                connection, _ = await loop.sock_accept(self._listener)
            except OSError:  # There is no file descriptor for it, or its client has left.
                await asyncio.sleep(_PAUSE_SECONDS)
                continue
            with connection:
                while not any(link.hand_over(connection) for link in self._least_busy_first()):
                    await asyncio.sleep(_PAUSE_SECONDS)

    def _least_busy_first(self) -> list[FrontEndLink]:
        closed = self._counters.closed_connections

        def load(entry: tuple[int, FrontEndLink]) -> tuple[int, int]:
            row, link = entry
            return link.connections_handed - closed[row], link.connections_handed

        return [link for _, link in sorted(self._ready(), key=load)]

    async def _keep_watching(self) -> None:
        models, drain = self._backend.models, self._backend.drain
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            self._generation()
            if drain.has_begun:
                for _, link in self._ready():
                    link.channel.notify(
                        "follow_drain", True, self._accepting.done(), drain.has_ended
                    )
            if self._engines.have_died():  # An idle server must learn of it too.
                asyncio.get_running_loop().run_in_executor(None, models.examine_all)
            for _, link in self._ready():
                link.silent_looks += 1
                if link.silent_looks > _STUCK_SECONDS / _LOOK_SECONDS:
                    link.child.process.kill()

    def _generation(self) -> int:
        models = self._backend.models
        seen = (
            [(each.name, each.candidate and each.candidate[:2]) for each in models.rollouts()],
            [(each.name, each.version) for each in models],
            {key: _state(models, *key) for key in models.loaded()},
        )
        if seen != self._models_seen:
            self._models_seen = seen
            self._counters.generation[0] += 1
        return self._counters.generation[0]

    async def _gather_reports(self) -> None:
        async def ask(link: FrontEndLink) -> None:
            with suppress(PeerGoneError):
                await link.channel.call("report")

        with suppress(TimeoutError):
            async with asyncio.timeout(_REPORT_SECONDS):
                await asyncio.gather(*(ask(link) for _, link in self._ready()))

    async def _next_front_end(self) -> FrontEndLink | None:
        while not self.should_exit:
            if ready := self._ready():
                return ready[next(self._turns) % len(ready)][1]
            await asyncio.sleep(_PAUSE_SECONDS)
        return None


def _state(models: Models, name: str, version: str) -> object:
    """All of a loaded version that a lease tells, and that can change."""
    if (predictor := models.held(name, version)) and isinstance(predictor.engine, RemoteEngine):
        return predictor.engine.placement.number, models.health.is_down(predictor)
    return None
