"""How a front end scores with a predictor of the parent's, which the parent keeps meanwhile.

So a request that was decoded for one version ends on that version, whatever is swapped.
"""

import asyncio
import gc
import weakref
from pathlib import Path
from typing import NamedTuple

from ....models.images.memory import Budget, Claim
from ....models.predictor import Predictor
from ...base.heap import trim_heap, trim_own_heap
from ...registry.health import Health
from ...registry.routing import Offer
from .channel import Channel
from .remote_engine import Placement, RemoteEngine
from .shared import Counters, ObjectHandle

# Less is not worth a message. All such pictures together may take an eighth of the budget.
_UNCOUNTED_BYTES = 24 * 2**20


class Lease(NamedTuple):
    number: int
    key: int  # of the parent's predictor
    name: str
    bundle: ObjectHandle
    placement: Placement
    is_down: bool


class LeasedOffer(NamedTuple):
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
        self._found: dict[tuple[str | None, str | None], Offer] = {}
        self._alive = weakref.WeakValueDictionary[int, LeasedPredictor]()

    async def offer(self, name: str | None = None, version: str | None = None) -> Offer:
        self.forget_outdated()
        if offer := self._found.get((name, version)):
            return offer
        leased: LeasedOffer = await self._parent.call("offer", name, version)
        candidate = leased.candidate and self.take(leased.candidate)
        offer = Offer(self.take(leased.predictor), leased.is_pinned, candidate, leased.share)
        self.forget_outdated()
        if leased.generation == self._generation:
            self._found[name, version] = offer
        return offer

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
