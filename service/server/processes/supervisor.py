"""The parent process. It keeps the front ends running, and hands each connection to one of them.

The parent's side of one front end: what that may ask for, and all that it holds meanwhile.

Shares a job's images among the front ends, so that they are decoded on all cores.
"""

import asyncio
import itertools
import logging
import math
import socket
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial

from starlette.types import ASGIApp, Message, Scope

from ....models.base.errors import SettingsError
from ....models.base.processes import Child, SharedMemory
from ....models.images.memory import Claim
from ....models.predictor import Predictor
from ...base.errors import ShuttingDownError
from ...base.settings import Settings
from ...http.access import HEALTH_PATHS
from ...inference.capacity import Admission, Capacity, uses_gpu
from ...inference.guards import TABLE_BYTES
from ...inference.items import Compared, Comparison, Options, Outcome, Scored, notify
from ...inference.scorer import Image
from ...jobs.errors import CrashError
from ...registry.catalog import Models, Route
from ...tracing.switch import note_export
from ..app import Backend, build_app
from ..server import GrpcPort, Server
from .channel import Channel, Counters, PeerGoneError
from .engines import Engines, Placement, RemoteEngine, SharedPredictor
from .front_end import Assignment, Lease, LeasedSelection, run_front_end

# Each of its threads may wait long, for memory or for an engine.
_waiting = ThreadPoolExecutor(1024, "waiting")


@dataclass
class Parent:
    backend: Backend
    app: ASGIApp
    engines: Engines
    generation: Callable[[], int]  # first raises it, if the models have changed
    gather_reports: Callable[[], Awaitable[None]]


class FrontEndLink:
    def __init__(self, parent: Parent, assign: Callable[[int, int], Assignment]) -> None:
        self._parent, self._backend = parent, parent.backend
        self.channel, self.is_ready, self.connections_handed = Channel(self), False, 0
        self.missed_checks = 0  # not seconds, which pass also while the whole server is paused
        self._numbers = itertools.count()
        self._leases: dict[int, SharedPredictor] = {}
        self._claims: dict[int, ExitStack] = {}
        self._socket, their_socket = socket.socketpair()
        self._connections, their_connections = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._connections.setblocking(False)
        with their_socket, their_connections:
            files = their_socket.fileno(), their_connections.fileno()
            self.child = Child("front end", run_front_end, assign(*files), files=files)

    async def serve(self) -> None:
        """Returns once the front end has ended, and all that it held is free."""
        try:
            await self.channel.open(self._socket)
            await self.channel.serve()
        finally:
            self.is_ready = False
            self.child.kill()
            self._connections.close()
            self._leases.clear()
            for number in list(self._claims):
                self.free_memory(number)

    def hand_over(self, connection: socket.socket) -> bool:
        try:
            socket.send_fds(self._connections, [b"c"], [connection.fileno()])
        except OSError:  # It has many to take up, or has just died.
            return False
        self.connections_handed += 1
        return True

    def lease(self, predictor: Predictor) -> Lease:
        assert isinstance(predictor, SharedPredictor)
        self._parent.generation()  # No front end may be ahead of the others.
        engine = predictor.engine
        assert isinstance(engine, RemoteEngine)
        number = next(self._numbers)
        if self.channel.is_open:
            self._leases[number] = predictor
        is_down = self._backend.models.health.is_down(predictor)
        shared = predictor.shared.handle
        return Lease(number, predictor.key, predictor.name, shared, engine.placement, is_down)

    # Called by the front end.

    def heartbeat(self) -> None:
        self.is_ready, self.missed_checks = True, 0

    async def acknowledge(self) -> None:
        """Its answer shows that all earlier messages have been acted on."""

    async def select(self, name: str | None, version: str | None) -> LeasedSelection:
        before = self._parent.generation()
        predictor, is_pinned, candidate, share = await self._backend.models.select(name, version)
        return LeasedSelection(
            before, self.lease(predictor), is_pinned, candidate and self.lease(candidate), share
        )

    def release(self, number: int) -> None:
        del self._leases[number]

    async def examine(self, key: int) -> Placement | None:
        """Where the engine works, if it does."""
        predictor = self._leased(key)
        works = await asyncio.wrap_future(
            _waiting.submit(self._backend.models.health.examine, predictor)
        )
        self._parent.generation()
        engine = predictor.engine
        return engine.placement if works and isinstance(engine, RemoteEngine) else None

    def note_export(self, fault: str | None) -> None:
        note_export(fault)

    def restart_engines(self) -> None:
        self._parent.engines.kill()

    async def reserve_memory(self, number: int, size: int) -> None:
        held = ExitStack()
        claim = held.enter_context(Claim(self._backend.budget))
        await asyncio.wrap_future(_waiting.submit(claim.reserve, size))
        self._claims[number] = held
        if not self.channel.is_open:
            self.free_memory(number)

    def free_memory(self, number: int) -> None:
        self._claims.pop(number).close()

    def record(
        self,
        batches: Sequence[tuple[int, Sequence[Scored]]],
        errors: Sequence[tuple[int, str, Sequence[str]]],
        pairs: Sequence[tuple[Compared, Comparison]],
        requests: Counter[tuple[str, int, str | None]],
    ) -> None:
        monitor = self._backend.monitor
        for key, batch in batches:
            notify(monitor.observers, self._leased(key), batch)
        for key, source, codes in errors:
            monitor.count_image_errors(self._leased(key), source, codes)
        for compared, pair in pairs:
            monitor.compare(compared, pair)
        for request, times in requests.items():
            monitor.requests.count(*request, times)

    async def answer(self, number: int, scope: Scope) -> None:
        """A request that does not score images."""

        async def receive() -> Message:
            try:
                return await self.channel.call("receive", number)
            except PeerGoneError:
                return {"type": "http.disconnect"}

        async def send(message: Message) -> None:
            self._parent.generation()  # Once a client has heard of a swap, all front ends have.
            with suppress(PeerGoneError):
                await self.channel.call("send", number, message)

        if scope["path"] not in HEALTH_PATHS:
            await self._parent.gather_reports()  # Whoever has a result finds it counted and stored.
        await self._parent.app(scope, receive, send)

    def _leased(self, key: int) -> Predictor:
        return next(each for each in self._leases.values() if each.key == key)


_PART_IMAGES = 32
_LONE_TRIES = 2  # One death may be chance, or a live request's doing.


class SpreadScorer:
    def __init__(
        self, front_ends: int, next_front_end: Callable[[], Awaitable[FrontEndLink | None]]
    ) -> None:
        """`next_front_end` gives None once the server is stopping."""
        self._front_ends, self._next_front_end = front_ends, next_front_end
        self._one_suspect = asyncio.Lock()

    def chunk_size(self, predictor: Predictor) -> int:
        return min(_PART_IMAGES * self._front_ends, 512)

    async def score(self, images: list[Image], route: Route, options: Options) -> list[Outcome]:
        step = math.ceil(len(images) / self._front_ends)
        parts = (images[start : start + step] for start in range(0, len(images), step))
        outcomes = await asyncio.gather(
            *(self._part(part, route.predictor, options) for part in parts)
        )
        return [outcome for part in outcomes for outcome in part]

    async def _part(
        self, images: list[Image], predictor: Predictor, options: Options
    ) -> list[Outcome]:
        if outcomes := await self._try(images, predictor, options):
            return outcomes
        return [await self._alone(image, predictor, options) for image in images]

    async def _alone(self, image: Image, predictor: Predictor, options: Options) -> Outcome:
        async with self._one_suspect:
            for _ in range(_LONE_TRIES):
                if outcomes := await self._try([image], predictor, options):
                    return outcomes[0]
        return CrashError.of_image()

    async def _try(
        self, images: list[Image], predictor: Predictor, options: Options
    ) -> list[Outcome] | None:
        """None if the front end died."""
        if (link := await self._next_front_end()) is None:
            return [ShuttingDownError() for _ in images]
        try:
            return await link.channel.call("score", link.lease(predictor), images, options)
        except PeerGoneError:
            return None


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
                link.missed_checks += 1
                if link.missed_checks > _STUCK_SECONDS / _LOOK_SECONDS:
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
