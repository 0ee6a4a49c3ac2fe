"""A process that parses, decodes and replies, on the connections that the parent hands to it.

It answers the routes that score images with the same code as a server of one process. All other
requests it passes on to the parent.

How a front end scores with a predictor of the parent's, which the parent keeps meanwhile.

So a request that was decoded for one version ends on that version, whatever is swapped.
"""

import asyncio
import gc
import itertools
import socket
import weakref
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import uvicorn
import uvloop
from starlette.types import Message, Receive, Scope, Send

from ....models.base.errors import LaplaceServeError
from ....models.base.processes import MemoryHandle
from ....models.images.memory import Budget, Claim
from ....models.predictor import Predictor
from ...base.logs import set_up_logging
from ...base.settings import Settings
from ...http.bodies import Drain
from ...http.middleware import Shortcut, match
from ...inference.capacity import Admission, Capacity, decode_bytes
from ...inference.guards import Guards
from ...inference.items import Compared, Comparison, Observer, Options, Outcome, Scored
from ...inference.scorer import Image, Scorer
from ...registry.catalog import Selection, Route
from ...registry.health import Health
from ...registry.loader import trim_heap, trim_own_heap
from ...tracing.switch import start_tracing, stop_tracing
from ..connections import Connection, uvicorn_config
from ..middleware import scoring_routes, with_middleware
from ..server import draining, start_grpc
from .channel import Channel, Counters, ObjectHandle
from .engines import Placement, RemoteEngine

# Less is not worth a message. All such pictures together may take an eighth of the budget.
_UNCOUNTED_BYTES = 24 * 2**20


class Lease(NamedTuple):
    number: int
    key: int  # of the parent's predictor
    name: str
    bundle: ObjectHandle
    placement: Placement
    is_down: bool


class LeasedSelection(NamedTuple):
    generation: int
    predictor: Lease
    is_pinned: bool
    candidate: Lease | None
    share: float


class LeasedPredictor(Predictor):
    def __init__(self, lease: Lease) -> None:
        super().__init__(lease.bundle.load(), RemoteEngine(lease.placement), Path())
        self.name, self.key, self.is_down = lease.name, lease.key, lease.is_down


class LeasedModels:
    """A front end's `ModelFinder`. It asks the parent only once after each change there."""

    def __init__(self, parent: Channel, counters: Counters) -> None:
        self._parent, self._counters = parent, counters
        self._generation = -1
        self._found: dict[tuple[str | None, str | None], Selection] = {}
        self._alive = weakref.WeakValueDictionary[int, LeasedPredictor]()

    async def select(self, name: str | None = None, version: str | None = None) -> Selection:
        self.forget_outdated()
        if selection := self._found.get((name, version)):
            return selection
        leased: LeasedSelection = await self._parent.call("select", name, version)
        candidate = leased.candidate and self.take(leased.candidate)
        selection = Selection(
            self.take(leased.predictor), leased.is_pinned, candidate, leased.share
        )
        self.forget_outdated()
        if leased.generation == self._generation:
            self._found[name, version] = selection
        return selection

    def forget_outdated(self) -> None:
        if self._generation != (generation := self._counters.generation[0]):
            self._generation, self._found = generation, {}
            asyncio.get_running_loop().call_later(1, _release_memory)

    def take(self, lease: Lease) -> Predictor:
        if predictor := self._alive.get(lease.key):
            self._parent.notify("release", lease.number)  # An earlier lease covers it.
            predictor.engine, predictor.is_down = RemoteEngine(lease.placement), lease.is_down
        else:
            predictor = self._alive[lease.key] = LeasedPredictor(lease)
            weakref.finalize(predictor, self._parent.notify_from_thread, "release", lease.number)
        return predictor


def _release_memory() -> None:
    gc.collect()  # The traceback of an earlier error may keep a retired predictor in a cycle.
    trim_heap()


def key_of(predictor: Predictor) -> int:
    assert isinstance(predictor, LeasedPredictor)
    return predictor.key


class ParentsHealth(Health):
    """Only the parent judges an engine, so that all front ends agree with /readyz."""

    def __init__(self, parent: Channel) -> None:
        super().__init__()
        self._parent = parent

    def is_down(self, predictor: Predictor) -> bool:
        return isinstance(predictor, LeasedPredictor) and predictor.is_down

    def examine(self, predictor: Predictor) -> bool:
        """An engine that has been replaced meanwhile did not work for this call."""
        placement = self._parent.call_from_thread("examine", key_of(predictor))
        return (
            isinstance(predictor.engine, RemoteEngine) and predictor.engine.placement == placement
        )


class ParentsBudget(Budget):
    """All front ends share the one allowance of memory for decoding."""

    def __init__(self, parent: Channel, total: int, threads: int) -> None:
        """`threads` decode, in all front ends together."""
        super().__init__(total)
        self._uncounted = min(_UNCOUNTED_BYTES, total // 8 // threads)
        self._parent = parent

    def acquire(self, claim: Claim) -> None:
        if claim.size > self._uncounted:
            self._parent.call_from_thread("reserve_memory", id(claim), claim.size)

    def release(self, claim: Claim) -> None:
        if claim.size > self.ordinary:
            trim_own_heap()
        if claim.size > self._uncounted:
            self._parent.notify_from_thread("free_memory", id(claim))


class Assignment(NamedTuple):
    settings: Settings
    capacity: Capacity
    counters: MemoryHandle
    guard_table: MemoryHandle
    state_folder: Path | None
    row: int
    rows: int
    grpc_address: str | None  # on which all front ends listen
    channel_file: int
    connections_file: int


def run_front_end(assignment: Assignment) -> None:
    set_up_logging(assignment.settings)
    uvloop.run(FrontEnd(assignment).work())


class _Reports:
    """What the parent's metrics and stores have yet to be told."""

    def __init__(self, parent: Channel) -> None:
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
            batches = [(key_of(predictor), batch) for predictor, batch in self._batches]
            errors = [(key_of(each), source, codes) for each, source, codes in self._errors]
            self._parent.notify("record", batches, errors, self._pairs, self._requests)
            self._batches, self._errors, self._pairs, self._requests = [], [], [], Counter()


class FrontEnd(uvicorn.Server):
    def __init__(self, assignment: Assignment) -> None:
        self._assignment, settings = assignment, assignment.settings
        self._parent = parent = Channel(self)
        start_tracing(tell_parent=partial(parent.notify_from_thread, "note_export"))
        self._counters = Counters(assignment.counters.open(), assignment.rows)
        self._models, self._health = LeasedModels(parent, self._counters), ParentsHealth(parent)
        self._reports, self._drain = _Reports(parent), Drain()
        admission = Admission(settings, self._counters.queue, assignment.row)
        budget = ParentsBudget(
            parent, decode_bytes(settings), assignment.rows * assignment.capacity.workers
        )
        guards = Guards(assignment.state_folder, settings.drift_burst, assignment.guard_table)
        self._scorer = Scorer(
            settings, assignment.capacity, admission, self._health, self._reports, budget, guards
        )

        self._routes = scoring_routes(settings, self._models, self._scorer)
        routed = Shortcut(self._forward, self._routes)
        self._app = with_middleware(routed, settings, self._drain, self._reports.count_request)
        self._numbers = itertools.count()
        self._forwarded: dict[int, tuple[Receive, Send]] = {}
        self._connecting: set[asyncio.Task[Any]] = set()
        self._grpc = None
        super().__init__(uvicorn_config(self._answer, settings, lifespan="off", interface="asgi3"))

    async def work(self) -> None:
        await self._parent.open(socket.socket(fileno=self._assignment.channel_file))
        listening = asyncio.create_task(self._parent.serve())
        self._scorer.scheduler.start()
        await self.serve([])
        await self._scorer.scheduler.stop()
        self._reports.send()
        await asyncio.to_thread(stop_tracing)
        await self._parent.call("acknowledge")
        listening.cancel()

    # Uvicorn's.

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._handed = socket.socket(fileno=self._assignment.connections_file)
        self._handed.setblocking(False)
        asyncio.get_running_loop().add_reader(self._handed, self._take_connections)
        if address := self._assignment.grpc_address:
            settings, rows = self._assignment.settings, self._assignment.rows
            self._grpc = await start_grpc(self._answer, settings, address, shared_by=rows)
        gc.collect()
        gc.freeze()  # Full collections need not walk all that was imported.

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        async with draining(self._grpc, self, self._assignment.settings):
            await super().shutdown(sockets)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Only the parent says when to stop."""

    async def on_tick(self, counter: int) -> bool:
        if counter % 10 == 0:
            self._parent.notify("heartbeat")
        self._reports.send()
        self._models.forget_outdated()
        if self._health.is_hung():
            self._parent.notify("restart_engines")
        return await super().on_tick(counter)

    # Called by the parent.

    async def report(self) -> None:
        self._reports.send()

    async def score(self, lease: Lease, images: list[Image], options: Options) -> list[Outcome]:
        return await self._scorer.score(images, Route(self._models.take(lease), "job"), options)

    async def receive(self, number: int) -> Message:
        if forwarded := self._forwarded.get(number):
            return await forwarded[0]()
        return {"type": "http.disconnect"}

    async def send(self, number: int, message: Message) -> None:
        if forwarded := self._forwarded.get(number):
            await forwarded[1](message)

    def follow_drain(self, has_begun: bool, is_closed: bool, has_ended: bool) -> None:
        self._drain.has_begun, self.should_exit = has_begun, is_closed
        if has_ended:
            self._scorer.scheduler.close()
            self._drain.end()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        # The parent has the same middleware, which must not see a request twice.
        app = self._app if match(self._routes, dict(scope)) else self._forward
        await app(scope, receive, send)

    async def _forward(self, scope: Scope, receive: Receive, send: Send) -> None:
        number = next(self._numbers)
        self._forwarded[number] = receive, send
        try:
            with suppress(LaplaceServeError):  # The parent has replied to it, and logged it.
                return await self._parent.call("answer", number, scope)
        finally:
            del self._forwarded[number]

    def _take_connections(self) -> None:
        loop = asyncio.get_running_loop()
        with suppress(BlockingIOError):
            while (handed := socket.recv_fds(self._handed, 1, 1))[0]:
                if not handed[1]:  # The kernel has dropped it, for want of a file descriptor.
                    self._count_closed()
                    continue
                connection = socket.socket(fileno=handed[1][0])
                task = loop.create_task(loop.connect_accepted_socket(self._connection, connection))
                self._connecting.add(task)
                task.add_done_callback(self._connecting.discard)

    def _connection(self) -> Connection:
        return Connection(
            self.config, on_lost=self._count_closed, server_state=self.server_state, app_state={}
        )

    def _count_closed(self) -> None:
        self._counters.closed_connections[self._assignment.row] += 1
