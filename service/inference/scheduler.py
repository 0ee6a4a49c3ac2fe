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
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from ...models.base.backbone import Activations
from ...models.base.errors import ImageError, ImageTooLargeError, LaplaceServeError
from ...models.base.machine import available_cpus
from ...models.engines import warmed_sizes
from ...models.engines.batcher import Batcher
from ...models.head.flag import is_flagged
from ...models.head.head import Scores
from ...models.head.update import same_pictures
from ...models.images.memory import DEFAULT_BUDGET, Budget, Claim
from ...models.images.reasons import reason_names
from ...models.predictor import Predictor
from ...models.results import Prediction
from ..base.errors import EngineDownError, ShuttingDownError, internal_error
from ..base.settings import Settings
from ..registry.health import Health
from .guards import Guards
from .items import Item, Observer, Outcome, Scored, notify

logger = logging.getLogger(__name__)

# How long a decoded image may wait while others that are already queued are decoded for its batch.
_FILL_SECONDS = 0.01
_GPU_FILL_SECONDS = 0.04

_CPU_BATCH_SIZE = 32
# On a CPU, batching pays only while images are small. Past that it costs latency and memory.
_CPU_BATCH_PIXELS = 2**18

_Step = Callable[[], None]


@dataclass(frozen=True)
class Capacity:
    """How many threads a scheduler has, and how large its batches are."""

    workers: int  # threads, each of which decodes or scores
    engine_workers: int  # how many of them may be in the engine at once
    fixed_batch_size: int | None = None
    on_gpu: bool = False

    @classmethod
    def plan(cls, settings: Settings, *, on_gpu: bool, front_ends: int = 1) -> Self:
        """The threads of one front end. On a CPU, the engine's process bounds all their calls."""
        cpus = math.ceil(available_cpus() / front_ends) if on_gpu else available_cpus()
        # On a GPU, one batch runs while others are copied or in the head. For a thousand classes,
        # the head costs about a tenth of decoding a photo, so it gets a share of the CPUs.
        engine_workers = (
            max(cpus // 4, 2) if on_gpu else max(cpus // (settings.engine_threads or 1), 1)
        )
        # A thread that waits for a GPU leaves its CPU free, so there decoding has all of them.
        # Otherwise at least two, so that one slow image does not stop all the others.
        workers = settings.workers or (cpus + engine_workers if on_gpu else max(cpus, 2))
        return cls(workers, min(engine_workers, workers), settings.batch_size, on_gpu)

    def batch_size(self, predictor: Predictor) -> int:
        if self.fixed_batch_size:
            return self.fixed_batch_size
        _, height, width = predictor.preprocessing.shape
        if sizes := warmed_sizes(predictor.engine, height, width):
            return sizes[-1]
        return min(max(_CPU_BATCH_PIXELS // (height * width), 1), _CPU_BATCH_SIZE)


def decode_bytes(settings: Settings) -> int:
    return settings.max_decode_bytes or DEFAULT_BUDGET.total


def uses_gpu(predictor: Predictor) -> bool:
    return str(predictor.engine.device).startswith("cuda")


class _Decoded(NamedTuple):
    item: Item
    pixels: np.ndarray


class _Lane:
    """The images of one priority."""

    def __init__(self) -> None:
        self.undecoded, self.decoded = deque[Item](), Batcher[_Decoded]()
        self.large = deque[Item]()  # not the workers' concern until decoded

    def __len__(self) -> int:
        return len(self.undecoded) + self.decoded.images

    def empty(self) -> list[Item]:
        items = [*self.undecoded, *self.large]
        self.undecoded.clear()
        self.large.clear()
        while self.decoded.images:
            items += [each.item for each in self.decoded.take(self.decoded.images)]
        return items


class Scheduler:
    """An image goes through `submit`, `_decode`, `_score` and `_deliver`.

    The `_next` methods choose each thread's next step. The queue has no bound of its own: see
    `Admission` in scorer.py.
    """

    def __init__(
        self,
        capacity: Capacity,
        max_pixels: int,
        observers: Sequence[Observer],
        budget: Budget,
        health: Health,
        guards: Guards,
    ) -> None:
        self.capacity, self._max_pixels, self._observers = capacity, max_pixels, observers
        self._budget, self._health, self._guards = budget, health, guards
        self._threads: list[threading.Thread] = []
        lock = threading.Lock()  # guards all that follows
        self._changed = threading.Condition(lock)  # wakes the workers
        self._has_large = threading.Condition(lock)  # wakes the threads for large images
        self._is_idle = threading.Condition(lock)  # wakes the shadows' thread
        self._lanes = self._live, self._jobs, self._shadows = _Lane(), _Lane(), _Lane()
        self._free_engines = capacity.engine_workers
        self._closed = False

    def start(self) -> None:
        self._loop, self._closed = asyncio.get_running_loop(), False
        roles = {"shadow": (self._is_idle, self._next_for_shadows)}
        for number in range(self.capacity.workers):
            roles[f"worker-{number}"] = self._changed, self._next_for_worker
            roles[f"large-{number}"] = self._has_large, self._next_large
        for name, role in roles.items():
            thread = threading.Thread(target=self._work, args=role, name=name, daemon=True)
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
                _turn_away(lane.empty())
            for condition in (self._changed, self._has_large, self._is_idle):
                condition.notify_all()

    async def stop(self) -> None:
        self.close()
        while self._threads:
            await asyncio.to_thread(self._threads.pop().join)

    def _wake(self, lane: _Lane) -> None:
        (self._is_idle if lane is self._shadows else self._changed).notify()

    def _work(self, woken: threading.Condition, next_step: Callable[[], _Step | None]) -> None:
        """A thread's life. `next_step` takes work from a lane under the lock, to be run outside."""
        while True:
            with woken:
                step = woken.wait_for(lambda: self._closed or next_step())
            if not callable(step):
                return
            try:
                step()
            except Exception:  # Nothing would replace this thread.
                logger.exception("A worker's step failed")
            del step  # An idle thread must not keep pixels, or a retired model, alive.

    def _next_for_worker(self) -> _Step | None:
        step = self._next_in(self._live or self._jobs)
        if step and (self._live or self._jobs):
            self._changed.notify()
        elif not step and self._shadows:
            self._is_idle.notify()
        return step

    def _next_in(self, lane: _Lane) -> _Step | None:
        """Score a batch if one is due and an engine is free, or else decode the next image."""
        if lane.decoded.images:
            batch_size = self.capacity.batch_size(lane.decoded.oldest.item.predictor)
            if self._free_engines:
                # A CPU's free cores share what waits. A GPU is one, and the head that follows it
                # costs five times as much an image in a batch of 2 as in one of 16.
                on_gpu = self.capacity.on_gpu
                share = len(lane) if on_gpu else math.ceil(len(lane) / self._free_engines)
                size = min(batch_size, share)
                seconds = _GPU_FILL_SECONDS if on_gpu else _FILL_SECONDS
                if lane.decoded.is_due(size, max_seconds=seconds):
                    self._free_engines -= 1
                    return partial(self._score_and_free_engine, lane.decoded.take(size))
            # Pixels are larger than files, so decode no further ahead than the engines need.
            if lane.decoded.images >= batch_size * self.capacity.engine_workers:
                return None
        return partial(self._decode, lane, lane.undecoded.popleft()) if lane.undecoded else None

    def _next_for_shadows(self) -> _Step | None:
        lane, is_scoring = self._shadows, self._free_engines < self.capacity.engine_workers
        if not lane or self._live or self._jobs or is_scoring:
            return None
        if lane.decoded.images:
            # On a CPU one image at a time, so that a request soon has the core to itself.
            predictor = lane.decoded.oldest.item.predictor
            size = self.capacity.batch_size(predictor) if self.capacity.on_gpu else 1
            if lane.decoded.is_due(min(size, len(lane))):
                return partial(self._score, lane.decoded.take(size))
        return partial(self._decode, lane, lane.undecoded.popleft())

    def _next_large(self) -> _Step | None:
        for lane in self._lanes:
            if lane.large:
                return partial(self._decode, lane, lane.large.popleft(), is_large=True)
        return None

    def _decode(self, lane: _Lane, item: Item, *, is_large: bool = False) -> None:
        def is_wanted() -> bool:
            return not (self._closed or item.outcome.done())

        began = item.decode_began = time.monotonic()
        image, item.image = item.image, None
        if image is None or item.outcome.done():
            return
        claim = _ServerClaim(self._budget, takes_large=is_large, is_wanted=is_wanted)
        pixels = _pixels_of(item, image, self._max_pixels, claim)
        if pixels is not None:
            item.decode_seconds = time.monotonic() - began
        if isinstance(pixels, LaplaceServeError):
            self._loop.call_soon_threadsafe(item.finish, pixels)
            return
        with self._changed:
            if not is_wanted():
                self._loop.call_soon_threadsafe(_turn_away, [item])
            elif pixels is None:
                item.image = image
                lane.large.append(item)
                self._has_large.notify()
            else:
                lane.decoded.add(_Decoded(item, pixels), kind=item.predictor)
                if is_large:  # A worker would go on to score it.
                    self._wake(lane)

    def _score_and_free_engine(self, batch: list[_Decoded]) -> None:
        try:
            self._score(batch)
        finally:
            with self._changed:
                self._free_engines += 1

    def _score(self, batch: list[_Decoded]) -> None:
        if not (batch := [each for each in batch if not each.item.outcome.done()]):
            return
        items, began = [each.item for each in batch], time.monotonic()
        for item in items:
            item.engine_began, item.batch_size = began, len(items)
        try:
            with self._health.engine_call(items[0].predictor, len(items)):
                outcomes = self._run_engine(batch)
        except Exception:  # The test of a failing engine can fail too.
            logger.exception("Scoring a batch of %d failed", len(items))
            outcomes: list[Outcome] = [internal_error()] * len(items)
        seconds = time.monotonic() - began
        for item in items:
            item.queue_seconds = began - item.submitted_at - item.decode_seconds
            item.inference_seconds = seconds
        self._loop.call_soon_threadsafe(self._deliver, items, outcomes)
        self._score_shadows(batch)

    def _run_engine(self, batch: list[_Decoded]) -> list[Outcome]:
        predictor, health = batch[0].item.predictor, self._health
        if not health.is_down(predictor):
            try:
                answers = _scores_of(batch)
                if any(scores.finite[row] for scores, row in answers) or health.examine(predictor):
                    return _outcomes(batch, answers)
            except Exception:
                if health.examine(predictor):  # If not, it logs that once, and not for each batch.
                    extra = {"request_id": batch[0].item.request_id if len(batch) == 1 else None}
                    logger.exception("Scoring a batch of %d failed", len(batch), extra=extra)
                    if len(batch) == 1:
                        return [internal_error()]
                    # One by one, so that only the image at fault fails.
                    return [self._run_engine([each])[0] for each in batch]
        return [EngineDownError(predictor)] * len(batch)

    def _score_shadows(self, scored: list[_Decoded]) -> None:
        """Score the shadows that share this batch's network, and so need only their heads."""
        batches = defaultdict[Predictor, list[_Decoded]](list)
        earlier = defaultdict[Predictor, list[tuple[Scores, int]]](list)
        for item, pixels in scored:
            if (shadow := item.shadow) and (reuses := shadow.reuses):
                batches[shadow.predictor].append(_Decoded(shadow, pixels))
                earlier[shadow.predictor].append(reuses)
        for predictor, batch in batches.items():
            try:
                outcomes = _outcomes(batch, _scores_of(batch, earlier[predictor]))
            except Exception:
                logger.exception("Scoring a shadow failed")
                outcomes: list[Outcome] = [internal_error()] * len(batch)
            self._loop.call_soon_threadsafe(self._deliver, [x.item for x in batch], outcomes)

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
        """An image from the try-it page follows its source's guard, but cannot move it."""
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


class _PostponedError(ImageError):
    """Stops a decoder before it allocates: the image is for another thread, or not wanted."""


class _ServerClaim(Claim):
    """Refuses what can never fit, where offline work would try it alone."""

    def __init__(self, budget: Budget, *, takes_large: bool, is_wanted: Callable[[], bool]) -> None:
        super().__init__(budget)
        self._takes_large, self._is_wanted = takes_large, is_wanted

    def reserve(self, size: int) -> None:
        if size > self.budget.largest:
            raise ImageTooLargeError(
                f"Decoding the image would take {size / 2**20:,.0f} MiB of memory, and the server "
                f"allows one image {self.budget.largest / 2**20:,.0f} MiB. Scale it down first, "
                "or give the server more memory or a higher --max-decode-bytes."
            )
        if size > self.budget.ordinary and not self._takes_large:
            raise _PostponedError
        super().reserve(size)
        if not self._is_wanted():  # The wait may have been long.
            raise _PostponedError


def _pixels_of(
    item: Item, image: bytes | np.ndarray, max_pixels: int, claim: Claim
) -> np.ndarray | LaplaceServeError | None:
    """The decoded image, the reason why there is none, or None if the claim has postponed it."""
    preprocessing = item.predictor.preprocessing
    try:
        if isinstance(image, np.ndarray):
            return _checked_pixels(image, preprocessing.shape)
        return preprocessing.decode(image, max_pixels=max_pixels, claim=claim)
    except _PostponedError:
        return None
    except ImageError as error:
        return _detached(error)
    except Exception:
        logger.exception("Preparing an image failed", extra={"request_id": item.request_id})
        return internal_error()


def _checked_pixels(pixels: np.ndarray, shape: tuple[int, int, int]) -> np.ndarray:
    if pixels.dtype != np.float32 or pixels.shape != shape:
        raise ImageError(
            f"The pixels are {pixels.dtype} of shape {pixels.shape}, "
            f"but the model takes float32 of shape {shape}."
        )
    if not np.isfinite(pixels).all():
        raise ImageError("The pixels hold NaN or infinity. Check the client's preprocessing.")
    return pixels


def _scores_of(
    batch: list[_Decoded], earlier: Sequence[tuple[Scores, int]] = ()
) -> list[tuple[Scores, int]]:
    """With the `earlier` scores of these images, nothing that they hold is computed again."""
    predictor, sources = batch[0].item.predictor, [each.item.options.source for each in batch]
    pixels = predictor.preprocessing.gather([each.pixels for each in batch])
    if not earlier:
        return predictor.score_sources(pixels, sources)
    rows = [[part[row] for part in scores.activations] for scores, row in earlier]
    activations = Activations(*map(np.stack, zip(*rows, strict=True)))
    known = [x.pixel_statistics[row] for x, row in earlier if x.pixel_statistics is not None]
    statistics = np.stack(known) if len(known) == len(batch) else None
    return predictor.score_sources(pixels, sources, activations, statistics)


def _outcomes(batch: list[_Decoded], answers: list[tuple[Scores, int]]) -> list[Outcome]:
    on_trial = defaultdict[str, list[tuple[Item, np.ndarray]]](list)
    for (item, _), (scores, row) in zip(batch, answers, strict=True):
        if item.is_on_trial and scores.pixel_statistics is not None:
            on_trial[item.options.source].append((item, scores.pixel_statistics[row]))
    for source, pairs in on_trial.items():
        items, statistics = zip(*pairs, strict=True)
        if (taught := items[0].predictor.for_source(source).head.taught) is not None:
            for item, same in zip(items, same_pictures(np.stack(statistics), taught), strict=True):
                item.has_taught = bool(same >= 0)
    return [_outcome(item, *answer) for (item, _), answer in zip(batch, answers, strict=True)]


def _outcome(item: Item, scores: Scores, row: int) -> Outcome:
    predictor, options = item.predictor.for_source(item.options.source), item.options
    try:
        result = predictor.result(
            scores,
            row,
            input=item.input,
            top_k=options.top_k,
            false_flag_rate=options.false_flag_rate,
        )
    except LaplaceServeError as error:
        return _detached(error)
    item.is_flagged = is_flagged(result["ood_p_value"], predictor.false_flag_rate)
    if item.is_flagged:
        item.ood_reasons = reason_names(scores.reason_strengths[row])
    if item.shadow:
        item.shadow.reuses = scores, row
    return result


def _detached(error: LaplaceServeError) -> LaplaceServeError:
    """Without its traceback, whose frames would keep a half-decoded picture in memory."""
    error.__cause__ = error.__context__ = None
    return error.with_traceback(None)


def _turn_away(items: Sequence[Item]) -> None:
    error = ShuttingDownError()
    for item in items:
        item.finish(error)
