"""A front end: a process that parses, decodes and replies, on connections from the parent.

It answers the routes that score images with the same code as a server of one process, and passes
all other requests on. `FrontEnd` is what the parent may call, and `FrontEndLink`, which lives in
the parent, is what the front end may call.

A front end leases each predictor, which the parent keeps meanwhile. So a request that was decoded
for one version ends on that version, whatever is swapped.
"""

import asyncio
import itertools
import logging
import socket
import weakref
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from mmap import mmap
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, NamedTuple

import uvloop
from starlette.types import Message, Receive, Scope, Send

from ...models.base.errors import LaplaceServeError
from ...models.base.processes import (
    AsyncChannel,
    Child,
    MemoryHandle,
    ObjectHandle,
    PeerGoneError,
    give_back_memory,
    trim_own_heap,
)
from ...models.images.memory import Budget, Claim
from ...models.predictor import Predictor
from ..base.errors import internal_error
from ..base.logs import set_up_logging
from ..base.settings import Settings
from ..http.access import HEALTH_PATHS
from ..http.middleware import Drain, Shortcut, find_route
from ..inference.guards import Guards
from ..inference.items import Observer, Options, Outcome, Scored, notify
from ..inference.scheduler import Capacity, decode_bytes
from ..inference.scorer import Admission, Image, Scorer
from ..inference.shadows import Compared, Comparison
from ..registry.catalog import Route, Selection
from ..registry.health import Health
from ..tracing import start_tracing, stop_tracing
from .connections import HttpServer, tune_garbage_collector
from .engines import Placement, RemoteEngine, SharedPredictor, remote_engine
from .scoring import scoring_routes, with_middleware

if TYPE_CHECKING:
    from .supervisor import Supervisor

logger = logging.getLogger(__name__)

# Less is not worth a message. All such pictures together may take an eighth of the budget.
_UNCOUNTED_BYTES = 24 * 2**20
# Each of its threads may wait long, for memory or for an engine.
_waiting = ThreadPoolExecutor(1024, "waiting")

_Parent = AsyncChannel["FrontEndLink"]


class Counters:
    """Each number has one writer, so there is no lock that a killed process could leave shut."""

    def __init__(self, memory: mmap, front_ends: int) -> None:
        numbers = memoryview(memory).cast("q")
        self.generation = numbers[:1]  # rises whenever a name may mean another predictor
        self.closed_connections = numbers[1 : 1 + front_ends]
        self.queue = numbers[1 + front_ends :]  # a row for each front end, and then the parent's

    @staticmethod
    def size(front_ends: int) -> int:
        return 8 * (1 + front_ends + 2 * (front_ends + 1))


class Assignment(NamedTuple):
    """What all front ends start with."""

    settings: Settings
    front_ends: int
    capacity: Capacity
    counters: MemoryHandle
    guard_table: MemoryHandle
    state_folder: Path | None
    grpc_address: str | None


class _Lease(NamedTuple):
    number: int
    name: str
    bundle: ObjectHandle
    placement: Placement
    is_down: bool


def _main(assignment: Assignment, row: int, calls: int, connections: int) -> None:
    set_up_logging(assignment.settings)
    front_end = FrontEnd(assignment, row, socket.socket(fileno=connections))
    uvloop.run(front_end.work(socket.socket(fileno=calls)))


def _map_error(error: Exception) -> Exception:
    if isinstance(error, LaplaceServeError):
        return error
    logger.error("A call between the server's processes failed", exc_info=error)
    return internal_error()


class FrontEnd(HttpServer):
    def __init__(self, assignment: Assignment, row: int, connections: socket.socket) -> None:
        self._assignment, self._row, self._connections = assignment, row, connections
        settings, capacity = assignment.settings, assignment.capacity
        self._parent = parent = _Parent(self, _map_error)
        start_tracing()
        self._counters = Counters(assignment.counters.open(), assignment.front_ends)
        self._models, self._health = _LeasedModels(parent, self._counters), _ParentsHealth(parent)
        self._reports, self._drain = _Reports(parent), Drain()
        admission = Admission(settings, self._counters.queue, row)
        threads = assignment.front_ends * capacity.workers
        budget = _ParentsBudget(parent, decode_bytes(settings), threads)
        guards = Guards(assignment.state_folder, settings.drift_burst, assignment.guard_table)
        self._scorer = Scorer(
            settings, capacity, admission, self._health, self._reports, budget, guards
        )
        self._routes = scoring_routes(settings, self._models, self._scorer)
        routed = Shortcut(self._forward, self._routes)
        self._scoring = with_middleware(routed, settings, self._drain, self._reports.count_request)
        self._forwarded: dict[int, tuple[Receive, Send]] = {}
        self._numbers = itertools.count()
        super().__init__(self._answer, settings, lifespan="off")

    async def work(self, calls: socket.socket) -> None:
        await self._parent.open(calls)
        listening = asyncio.create_task(self._parent.serve())
        self._scorer.scheduler.start()
        await self.serve([])
        await self._scorer.scheduler.stop()
        self._reports.send()
        await asyncio.to_thread(stop_tracing)
        await self._parent.call(FrontEndLink.acknowledge)
        listening.cancel()

    # Called by Uvicorn.

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._connections.setblocking(False)
        asyncio.get_running_loop().add_reader(self._connections, self._take_connections)
        if address := self._assignment.grpc_address:
            await self.start_grpc(address, shared_by=self._assignment.front_ends)
        tune_garbage_collector()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Only the parent says when to stop."""

    async def on_tick(self, counter: int) -> bool:
        if (is_hung := self._health.is_hung()) or counter % 10 == 0:
            self._parent.notify(FrontEndLink.heartbeat, is_hung)
        self._reports.send()
        self._models.forget_outdated()
        return await super().on_tick(counter)

    # Called by the parent.

    async def report(self) -> None:
        self._reports.send()

    async def score(self, lease: _Lease, images: list[Image], options: Options) -> list[Outcome]:
        return await self._scorer.score(images, Route(self._models.take(lease), "job"), options)

    async def receive(self, number: int) -> Message:
        if forwarded := self._forwarded.get(number):
            return await forwarded[0]()
        return {"type": "http.disconnect"}

    async def send(self, number: int, message: Message) -> None:
        if forwarded := self._forwarded.get(number):
            await forwarded[1](message)

    def follow_drain(self, is_closed: bool, has_ended: bool) -> None:
        self._drain.has_begun, self.should_exit = True, is_closed
        if has_ended:
            self._scorer.scheduler.close()
            self._drain.end()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        # The parent has the same middleware, which must not see a request twice.
        app = self._scoring if find_route(self._routes, dict(scope)) else self._forward
        await app(scope, receive, send)

    async def _forward(self, scope: Scope, receive: Receive, send: Send) -> None:
        number = next(self._numbers)
        self._forwarded[number] = receive, send
        try:
            with suppress(LaplaceServeError):  # The parent has replied to it, and logged it.
                await self._parent.call(FrontEndLink.answer, number, scope)
        finally:
            del self._forwarded[number]

    def _take_connections(self) -> None:
        with suppress(BlockingIOError):
            while (handed := socket.recv_fds(self._connections, 1, 1))[0]:
                if files := handed[1]:
                    self.take(socket.socket(fileno=files[0]), self._count_closed)
                else:  # The kernel has dropped it, for want of a file descriptor.
                    self._count_closed()

    def _count_closed(self) -> None:
        self._counters.closed_connections[self._row] += 1


class _LeasedPredictor(Predictor):
    def __init__(self, lease: _Lease) -> None:
        super().__init__(lease.bundle.load(), RemoteEngine(lease.placement), Path())
        self.name, self.lease_number, self.is_down = lease.name, lease.number, lease.is_down


def _lease_number(predictor: Predictor) -> int:
    assert isinstance(predictor, _LeasedPredictor)
    return predictor.lease_number


class _LeasedModels:
    """A `ModelFinder` that asks the parent only once after each change there."""

    def __init__(self, parent: _Parent, counters: Counters) -> None:
        self._parent, self._counters = parent, counters
        self._generation = -1
        self._found: dict[tuple[str | None, str | None], Selection] = {}
        self._alive = weakref.WeakValueDictionary[MemoryHandle, _LeasedPredictor]()

    async def select(self, name: str | None = None, version: str | None = None) -> Selection:
        self.forget_outdated()
        found = self._found  # After a change meanwhile, no later request looks into this one.
        if (name, version) not in found:
            lease, is_pinned, other, share = await self._parent.call(
                FrontEndLink.select, name, version
            )
            found[name, version] = Selection(
                self.take(lease), is_pinned, other and self.take(other), share
            )
        return found[name, version]

    def forget_outdated(self) -> None:
        if self._generation != (generation := self._counters.generation[0]):
            self._generation, self._found = generation, {}
            # The traceback of an earlier error may keep a retired predictor in a cycle.
            asyncio.get_running_loop().call_later(1, give_back_memory)

    def take(self, lease: _Lease) -> Predictor:
        if predictor := self._alive.get(lease.bundle.memory):
            self._release(lease.number)  # An earlier lease covers it.
            predictor.engine, predictor.is_down = RemoteEngine(lease.placement), lease.is_down
        else:
            predictor = self._alive[lease.bundle.memory] = _LeasedPredictor(lease)
            weakref.finalize(predictor, self._release, lease.number)
        return predictor

    def _release(self, number: int) -> None:
        self._parent.notify_from_thread(FrontEndLink.release, number)


class _ParentsHealth(Health):
    """Only the parent judges an engine, so that all front ends agree with /readyz."""

    def __init__(self, parent: _Parent) -> None:
        super().__init__()
        self._parent = parent

    def is_down(self, predictor: Predictor) -> bool:
        return isinstance(predictor, _LeasedPredictor) and predictor.is_down

    def examine(self, predictor: Predictor) -> bool:
        """An engine that has been replaced meanwhile did not work for this call."""
        working = self._parent.call_from_thread(FrontEndLink.examine, _lease_number(predictor))
        return working == remote_engine(predictor).placement


class _ParentsBudget(Budget):
    """All front ends share the one allowance of memory for decoding."""

    def __init__(self, parent: _Parent, total: int, threads: int) -> None:
        """`threads` decode, in all front ends together."""
        super().__init__(total)
        self._uncounted = min(_UNCOUNTED_BYTES, total // 8 // threads)
        self._parent = parent

    def acquire(self, claim: Claim) -> None:
        if claim.size > self._uncounted:
            self._parent.call_from_thread(FrontEndLink.reserve_memory, id(claim), claim.size)

    def release(self, claim: Claim) -> None:
        if claim.size > self.ordinary:
            trim_own_heap()
        if claim.size > self._uncounted:
            self._parent.notify_from_thread(FrontEndLink.free_memory, id(claim))


class _Reports:
    """What the parent's metrics and stores have yet to be told."""

    def __init__(self, parent: _Parent) -> None:
        self._parent = parent
        self._batches: list[tuple[Predictor, Sequence[Scored]]] = []
        self._errors: list[tuple[Predictor, str, Sequence[str]]] = []
        self._pairs: list[tuple[Compared, Comparison]] = []
        self._requests = Counter[tuple[str, int, str | None]]()
        self.observers: Sequence[Observer] = [
            lambda predictor, batch: self._batches.append((predictor, batch))
        ]

    def count_image_errors(self, predictor: Predictor, source: str, codes: Sequence[str]) -> None:
        self._errors.append((predictor, source, codes))

    def compare(self, compared: Compared, pair: Comparison) -> None:
        self._pairs.append((compared, pair))

    def count_request(self, route: str, status: int, error_code: str | None) -> None:
        self._requests[route, status, error_code] += 1

    def send(self) -> None:
        if self._batches or self._errors or self._pairs or self._requests:
            batches = [(_lease_number(predictor), batch) for predictor, batch in self._batches]
            errors = [(_lease_number(each), source, codes) for each, source, codes in self._errors]
            self._parent.notify(FrontEndLink.record, batches, errors, self._pairs, self._requests)
            self._batches, self._errors, self._pairs, self._requests = [], [], [], Counter()


class FrontEndLink:
    """The parent's side of one front end, with all that this holds meanwhile."""

    def __init__(self, supervisor: "Supervisor", assignment: Assignment, row: int) -> None:
        self._supervisor, self._backend = supervisor, supervisor.backend
        self.channel = AsyncChannel[FrontEnd](self, _map_error)
        self.row, self.connections_handed = row, 0
        self.is_ready = self.is_hung = False  # the latter: in a call to an engine
        self.missed_checks = 0  # not seconds, which pass also while the whole server is paused
        self._numbers = itertools.count()
        self._leases: dict[int, Predictor] = {}
        self._claims: dict[int, ExitStack] = {}
        self._calls, their_calls = socket.socketpair()
        self._connections, their_connections = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._connections.setblocking(False)
        with their_calls, their_connections:
            files = their_calls.fileno(), their_connections.fileno()
            self.child = Child("front end", partial(_main, assignment, row, *files), files)

    async def serve(self) -> None:
        """Returns once the front end has ended, and all that it held is free."""
        try:
            await self.channel.open(self._calls)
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

    def lease(self, predictor: Predictor) -> _Lease:
        assert isinstance(predictor, SharedPredictor)
        self._supervisor.generation()  # No front end may be ahead of the others.
        placement, number = remote_engine(predictor).placement, next(self._numbers)
        if self.channel.is_open:
            self._leases[number] = predictor
        is_down = self._backend.models.health.is_down(predictor)
        return _Lease(number, predictor.name, predictor.shared.handle, placement, is_down)

    # Called by the front end.

    def heartbeat(self, is_hung: bool) -> None:
        self.is_ready, self.is_hung, self.missed_checks = True, is_hung, 0
        if is_hung:
            self._supervisor.engines.kill()

    async def acknowledge(self) -> None:
        """Its answer shows that all earlier messages have been acted on."""

    async def select(
        self, name: str | None, version: str | None
    ) -> tuple[_Lease, bool, _Lease | None, float]:
        predictor, is_pinned, candidate, share = await self._backend.models.select(name, version)
        return self.lease(predictor), is_pinned, candidate and self.lease(candidate), share

    def release(self, number: int) -> None:
        del self._leases[number]

    async def examine(self, number: int) -> Placement | None:
        """Where the engine works, if it does."""
        predictor, health = self._leases[number], self._backend.models.health
        works = await asyncio.wrap_future(_waiting.submit(health.examine, predictor))
        self._supervisor.generation()
        return remote_engine(predictor).placement if works else None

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
        for number, batch in batches:
            notify(monitor.observers, self._leases[number], batch)
        for number, source, codes in errors:
            monitor.count_image_errors(self._leases[number], source, codes)
        for compared, pair in pairs:
            monitor.compare(compared, pair)
        for request, times in requests.items():
            monitor.requests.count(*request, times)

    async def answer(self, number: int, scope: Scope) -> None:
        """A request that does not score images."""

        async def receive() -> Message:
            try:
                return await self.channel.call(FrontEnd.receive, number)
            except PeerGoneError:
                return {"type": "http.disconnect"}

        async def send(message: Message) -> None:
            self._supervisor.generation()  # Once a client has heard of a swap, all front ends have.
            with suppress(PeerGoneError):
                await self.channel.call(FrontEnd.send, number, message)

        if scope["path"] not in HEALTH_PATHS:  # Whoever has a result finds it counted and stored.
            await self._supervisor.gather_reports()
        await self._supervisor.app(scope, receive, send)
