"""The parent's side of one front end: what that may ask for, and all that it holds meanwhile."""

import asyncio
import itertools
import socket
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass

from starlette.types import ASGIApp, Message, Scope

from ....models.base.processes import Child
from ....models.images.memory import Claim
from ....models.predictor import Predictor
from ...http.access import HEALTH_PATHS
from ...inference.observations import Compared, Comparison, Scored, notify
from ...tracing.switch import note_export
from ..backend import Backend
from .channel import Channel, PeerGoneError
from .engines import Engines, SharedPredictor
from .front_end import Assignment, run_front_end
from .leases import Lease, LeasedOffer
from .remote_engine import Placement, RemoteEngine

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
        self.silent_looks = 0  # not seconds, which pass also while the whole server is paused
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
        self.is_ready, self.silent_looks = True, 0

    async def acknowledge(self) -> None:
        """Its answer shows that all earlier messages have been acted on."""

    async def offer(self, name: str | None, version: str | None) -> LeasedOffer:
        before = self._parent.generation()
        predictor, is_pinned, candidate, share = await self._backend.models.offer(name, version)
        return LeasedOffer(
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
