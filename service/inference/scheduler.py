"""Decodes and scores images off the event loop, in batches across requests.

One pool of threads does both steps. No processor then idles while the other step is the slow one,
and a lone image is decoded and scored by the same thread, with no wait for company.

An image whose header shows that it is large is handed to other threads, which wait there for
memory. So ordinary images never queue behind it. Nor do they behind a shadow, which has a thread
of its own and takes none of the engine's places.
"""

import asyncio
import logging
import math
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np

from ...models.base.errors import LaplaceServeError
from ...models.images.memory import Budget, default_budget
from ...models.predictor import Predictor
from ...models.results import Prediction
from ..base.errors import ShuttingDownError, internal_error
from ..registry.health import Health
from .capacity import Capacity
from .guards import Guards
from .items import (
    Item,
    NotHereError,
    Observer,
    Outcome,
    Scored,
    ServerClaim,
    notify,
    prepare,
    score,
    score_twins,
)

logger = logging.getLogger(__name__)

# How long a decoded image may wait while others that are already queued are decoded for its batch.
_FILL_SECONDS = 0.01
_GPU_FILL_SECONDS = 0.04


class _Decoded(NamedTuple):
    item: Item
    pixels: np.ndarray
    since: float


@dataclass
class _Lane:
    undecoded: deque[Item] = field(default_factory=deque)
    decoded: deque[_Decoded] = field(default_factory=deque)
    large: deque[Item] = field(default_factory=deque)  # not the workers' concern until decoded

    def __len__(self) -> int:
        return len(self.undecoded) + len(self.decoded)

    def take_batch(self, size: int) -> list[_Decoded]:
        """The oldest decoded image, and the next ones for the same predictor."""
        predictor = self.decoded[0].item.predictor
        batch, others = [], []
        while self.decoded and len(batch) < size:
            entry = self.decoded.popleft()
            (batch if entry.item.predictor is predictor else others).append(entry)
        self.decoded.extendleft(reversed(others))
        return batch


class Scheduler:
    """Knows no transport. Callers bound what they submit: live requests do so by `Admission`."""

    def __init__(
        self,
        capacity: Capacity,
        *,
        max_pixels: int,
        observers: Sequence[Observer],
        budget: Budget | None = None,
        health: Health | None = None,
        guards: Guards | None = None,
    ) -> None:
        self.capacity = capacity
        self._max_pixels = max_pixels
        self._observers = observers
        self._budget, self._health = budget or default_budget(), health or Health()
        self._guards = guards or Guards(None)
        self._threads: list[threading.Thread] = []
        lock = threading.Lock()  # guards all that follows
        self._changed, self._has_large = threading.Condition(lock), threading.Condition(lock)
        self._is_idle = threading.Condition(lock)
        self._lanes = self._live, self._jobs, self._shadows = _Lane(), _Lane(), _Lane()
        self._free_engines = capacity.engine_workers
        self._closed = False

    def start(self) -> None:
        self._loop, self._closed = asyncio.get_running_loop(), False
        waits = {"shadow": self._wait_for_shadow}
        for number in range(self.capacity.workers):
            waits[f"worker-{number}"] = self._wait_for_step
            waits[f"large-{number}"] = self._wait_for_large
        for name, wait in waits.items():
            thread = threading.Thread(target=_work, args=(wait,), name=name, daemon=True)
            self._threads.append(thread)
            thread.start()

    def submit(self, items: Sequence[Item]) -> None:
        """Queue items of one kind. Jobs are taken up while no request waits, and shadows last."""
        now = time.monotonic()
        for item in items:
            item.submitted_at = now
        lane = {"job": self._jobs, "shadow": self._shadows}.get(items[0].traffic, self._live)
        with self._changed:
            if not self._closed:
                lane.undecoded.extend(items)
                self._wake(lane)
                return
        _turn_away(items)

    def close(self) -> None:
        """Turn away all that waits. What is already in the engine still gets its answer."""
        with self._changed:
            self._closed = True
            for lane in self._lanes:
                _turn_away([*lane.undecoded, *lane.large, *(entry.item for entry in lane.decoded)])
                lane.undecoded.clear()
                lane.large.clear()
                lane.decoded.clear()
            self._changed.notify_all()
            self._has_large.notify_all()
            self._is_idle.notify_all()

    async def stop(self) -> None:
        self.close()
        while self._threads:
            await asyncio.to_thread(self._threads.pop().join)

    def _wake(self, lane: _Lane) -> None:
        (self._is_idle if lane is self._shadows else self._changed).notify()

    def _wait_for_step(self) -> Callable[[], None] | None:
        with self._changed:
            while not self._closed:
                if step := self._take_step():
                    if self._live or self._jobs:
                        self._changed.notify()
                    return step
                if self._shadows:
                    self._is_idle.notify()
                self._changed.wait()
        return None

    def _wait_for_shadow(self) -> Callable[[], None] | None:
        with self._is_idle:
            while not self._closed:
                is_scoring = self._free_engines < self.capacity.engine_workers
                if self._shadows and not (self._live or self._jobs or is_scoring):
                    return self._take_shadow_step()
                self._is_idle.wait()
        return None

    def _wait_for_large(self) -> Callable[[], None] | None:
        with self._has_large:
            while not self._closed:
                for lane in self._lanes:
                    if lane.large:
                        return partial(self._decode, lane, lane.large.popleft(), is_large=True)
                self._has_large.wait()
        return None

    def _take_step(self) -> Callable[[], None] | None:
        lane = self._live or self._jobs
        if lane.decoded:
            oldest = lane.decoded[0]
            batch_size = self.capacity.batch_size(oldest.item.predictor)
            if self._free_engines:
                # A CPU's free cores share what waits. A GPU is one, and the head that follows it
                # costs five times as much an image in a batch of 2 as in one of 16.
                on_gpu = self.capacity.on_gpu
                share = min(
                    batch_size, math.ceil(len(lane) / (1 if on_gpu else self._free_engines))
                )
                patience = _GPU_FILL_SECONDS if on_gpu else _FILL_SECONDS
                if len(lane.decoded) >= share or time.monotonic() - oldest.since > patience:
                    self._free_engines -= 1
                    return partial(self._score_and_free_engine, lane.take_batch(share))
            # Pixels are larger than files, so decode no further ahead than the engines need.
            if len(lane.decoded) >= batch_size * self.capacity.engine_workers:
                return None
        return partial(self._decode, lane, lane.undecoded.popleft()) if lane.undecoded else None

    def _take_shadow_step(self) -> Callable[[], None]:
        lane = self._shadows
        if lane.decoded:
            # On a CPU one image at a time, so that a request soon has the core to itself.
            predictor = lane.decoded[0].item.predictor
            size = self.capacity.batch_size(predictor) if self.capacity.on_gpu else 1
            if len(lane.decoded) >= size or not lane.undecoded:
                return partial(self._score, lane.take_batch(size))
        return partial(self._decode, lane, lane.undecoded.popleft())

    def _decode(self, lane: _Lane, item: Item, *, is_large: bool = False) -> None:
        def is_wanted() -> bool:
            return not (self._closed or item.outcome.done())

        claim = ServerClaim(self._budget, takes_large=is_large, is_wanted=is_wanted)
        began = item.decode_began = time.monotonic()
        try:
            pixels = prepare(item, max_pixels=self._max_pixels, claim=claim)
        except NotHereError:
            with self._changed:
                if is_wanted():
                    lane.large.append(item)
                    self._has_large.notify()
                else:
                    self._loop.call_soon_threadsafe(_turn_away, [item])
            return
        ended = time.monotonic()
        item.decode_seconds = ended - began
        if isinstance(pixels, LaplaceServeError):
            self._loop.call_soon_threadsafe(item.finish, pixels)
        elif pixels is not None:
            with self._changed:
                if self._closed:
                    self._loop.call_soon_threadsafe(_turn_away, [item])
                else:
                    lane.decoded.append(_Decoded(item, pixels, ended))
                    if is_large:  # A worker would go on to score it.
                        self._wake(lane)

    def _score_and_free_engine(self, batch: list[_Decoded]) -> None:
        try:
            self._score(batch)
        finally:
            with self._changed:
                self._free_engines += 1

    def _score(self, batch: list[_Decoded]) -> None:
        if wanted := [entry for entry in batch if not entry.item.outcome.done()]:
            items = [entry.item for entry in wanted]
            began = time.monotonic()
            for item in items:
                item.engine_began, item.batch_size = began, len(items)
            try:
                with self._health.engine_call(items[0].predictor, len(items)):
                    outcomes = score(items, [entry.pixels for entry in wanted], self._health)
            except Exception:  # The test of a failing engine can fail too.
                logger.exception("Scoring a batch of %d failed", len(items))
                outcomes: list[Outcome] = [internal_error()] * len(items)
            seconds = time.monotonic() - began
            for item in items:
                item.queue_seconds = began - item.submitted_at - item.decode_seconds
                item.inference_seconds = seconds
            self._loop.call_soon_threadsafe(self._deliver, items, outcomes)
            self._score_twins(wanted)

    def _score_twins(self, batch: list[_Decoded]) -> None:
        by_predictor = defaultdict[Predictor, list[tuple[Item, np.ndarray]]](list)
        for item, pixels, _ in batch:
            if item.twin and item.twin.activations:
                by_predictor[item.twin.predictor].append((item.twin, pixels))
        for pairs in by_predictor.values():
            twins, pixels = zip(*pairs, strict=True)
            self._loop.call_soon_threadsafe(self._deliver, twins, score_twins(twins, pixels))

    def _deliver(self, items: Sequence[Item], outcomes: list[Outcome]) -> None:
        pairs = list(zip(items, outcomes, strict=True))
        self._guard(pairs)
        scored = [
            Scored.of(i, each)
            for i, each in pairs
            if not (i.traffic == "shadow" or isinstance(each, LaplaceServeError))
        ]
        if scored:
            notify(self._observers, items[0].predictor, scored)
        for item, outcome in pairs:
            item.finish(outcome)

    def _guard(self, pairs: list[tuple[Item, Outcome]]) -> None:
        """A try from a page is no part of any stream."""
        streams = defaultdict[tuple[str, bool], list[Prediction]](list)
        for item, outcome in pairs:
            if isinstance(outcome, LaplaceServeError):
                continue
            if item.traffic == "job":
                self._guards.judge_job(item.predictor, item.options.source, outcome)
            else:
                counts = item.moves_guard and item.traffic != "trial"
                streams[item.options.source, counts].append(outcome)
        for (source, counts), results in streams.items():
            self._guards.judge(pairs[0][0].predictor, source, results, counts=counts)


def _work(wait_for_step: Callable[[], Callable[[], None] | None]) -> None:
    while step := wait_for_step():
        try:
            step()
        except Exception:  # Nothing would replace this thread.
            logger.exception("A worker's step failed")
        del step  # An idle thread must not keep pixels, or a retired model, alive.


def _turn_away(items: Sequence[Item]) -> None:
    error = ShuttingDownError()
    for item in items:
        item.finish(error)
