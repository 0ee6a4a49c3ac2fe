"""The server's side of the store: hands it images and labels on one thread, and audits those.

The event loop never waits for the disk, and a disk that fails costs no prediction.
"""

import asyncio
import errno
import logging
import queue
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Literal, TypeVar, get_args

import numpy as np
from prometheus_client import CollectorRegistry
from prometheus_client.core import Metric
from prometheus_client.registry import Collector
from pydantic import BaseModel, Field

from ....models.head.guard import is_over_budget
from ....models.io.files import expanded
from ....models.predictor import Predictor
from ....models.results import Prediction
from ...base.errors import ServiceError
from ...base.settings import Settings
from ...inference.guards import Guards, SourceFile, SourceKey, read_source_files, write_source_file
from ...inference.items import Scored
from ...registry.catalog import Models
from ..metrics import VERSION, counter, gauge
from . import sample
from .records import (
    Change,
    Entry,
    KeptFor,
    Record,
    SourceState,
    StoreOffError,
    StoreUnavailableError,
    TrueLabel,
    Written,
    suffix_of,
)
from .sample import SourceSummary
from .store import Cause, Limits, Store

logger = logging.getLogger(__name__)

MAX_TASKS = 1024
MAX_BYTES = 128 * 2**20
_UPKEEP_SECONDS = 5
_QUIET_SECONDS = 60
# How long a request, or the shutdown, waits for what is queued.
_TIMEOUT_SECONDS = 3
_LABEL_BYTES = 512

T = TypeVar("T")
# Each has the bounds to itself, so that a flood of flags costs no label and none of the sample.
Lane = Literal["requests", "sample", "other images"]


class StoreState(BaseModel):
    models: dict[str, list[str]] = Field(description="Their sources. Empty: images with none.")
    images: int
    labelled: int
    is_full: bool = Field(description="Labelled images fill it, or its disk is full.")
    write_error: str | None = Field(description="Why the last write failed, if it did.")
    label_retention: float | None = Field(description="Seconds. Null: labels stay for ever.")
    set_aside: int = Field(description="Images that cannot be read.")
    sample_rate: float


class Writer:
    """One thread that does disk work in order, behind a queue with a bound."""

    def __init__(self) -> None:
        self._tasks = queue.SimpleQueue[Callable[[], None] | None]()
        self._lock = threading.Lock()  # guards the two below, and is never held for disk work
        self._count, self._size = Counter[Lane](), Counter[Lane]()
        self._quiet_until = 0.0

    def submit(
        self, task: Callable[[], T], size: int = 0, lane: Lane = "requests"
    ) -> Future[T | None] | None:
        """Never waits. None if the queue is full; the result is None if the task fails."""
        with self._lock:
            if self._count[lane] >= MAX_TASKS or self._size[lane] + size > MAX_BYTES:
                return None
            self._count[lane] += 1
            self._size[lane] += size
        future = Future[T | None]()
        future.set_running_or_notify_cancel()  # It is done even if its caller stops waiting.

        def run() -> None:
            result = self._attempt(task)
            with self._lock:
                self._count[lane] -= 1
                self._size[lane] -= size
            future.set_result(result)

        self._tasks.put(run)
        return future

    def start(self, upkeep: Callable[[], None]) -> None:
        """`upkeep` runs at once, and then every few seconds."""
        # A daemon, so that a disk that hangs cannot keep the process from ending.
        threading.Thread(None, self._work, "flagged-writer", [upkeep], daemon=True).start()

    def stop(self) -> None:
        """After what is queued."""
        self._tasks.put(None)

    def _work(self, upkeep: Callable[[], None]) -> None:
        while True:
            self._attempt(upkeep)
            until = time.monotonic() + _UPKEEP_SECONDS
            with suppress(queue.Empty):
                while (left := until - time.monotonic()) > 0:
                    if not (task := self._tasks.get(timeout=left)):
                        return
                    task()

    def _attempt(self, task: Callable[[], T]) -> T | None:
        try:
            return task()
        except Exception as error:
            if time.monotonic() >= self._quiet_until:
                self._quiet_until = time.monotonic() + _QUIET_SECONDS
                logger.error(
                    "The flagged store cannot be written (%s). Predictions go on. "
                    "Check the volume of --flagged-dir.",
                    error,
                    exc_info=not isinstance(error, OSError),
                )
        return None


class _Evidence(SourceFile):
    budget: float
    # The sampled images that were accepted, by id: their time, and whether a label says "wrong".
    answers: dict[str, tuple[float, bool]]

    def shows_too_many_errors(self) -> bool:
        """In the order of time, as scripts label, or of the ids, by which the server draws."""
        by_time = np.array([wrong for _, wrong in sorted(self.answers.values())], bool)
        by_lot = np.array([self.answers[id][1] for id in sorted(self.answers)], bool)
        return is_over_budget(by_time, self.budget) or is_over_budget(
            by_lot, self.budget, one_bet=True
        )


class _Audit:
    """Holds each source to its error budget, by the labels on the random sample.

    The evidence against a source is copied to the state folder. So it outlasts the images, and only
    corrected labels or another head end the stop. Once made, it is for the store's thread only.
    """

    def __init__(self, models: Models, guards: Guards) -> None:
        self._models, self._guards = models, guards
        self._folder = guards.state_folder and guards.state_folder / "audit"
        self._stopped: dict[SourceKey, _Evidence] = {}
        for evidence, last_image in read_source_files(self._folder, _Evidence):
            self._stopped[evidence.key] = evidence
            guards.set_over_budget(evidence.key, evidence.since, last_image)

    def judge(self, entries: Iterable[Entry], wrong: Mapping[str, bool]) -> None:
        """Of the sample's accepted images. `wrong` has their labels, and any just come or gone."""
        accepted = defaultdict[SourceKey, dict[str, tuple[float, bool]]](dict)
        for entry in entries:
            key = SourceKey(entry.model, entry.head, entry.source)
            accepted[key][entry.id] = entry.time, wrong.get(entry.id, False)
        for key in accepted.keys() | self._stopped.keys():
            if old := self._stopped.get(key):
                kept = {id: (at, wrong.get(id, was)) for id, (at, was) in old.answers.items()}
                new = old.model_copy(update={"answers": kept})
                if not new.shows_too_many_errors():  # Later labels may.
                    # A deleted image comes again as a gap, with its time and another id.
                    times = {at for at, _ in kept.values()}
                    more = {id: each for id, each in accepted[key].items() if each[0] not in times}
                    new = old.model_copy(update={"answers": kept | more})
            elif any(is_wrong for _, is_wrong in accepted[key].values()) and (
                budget := self._budget(key)
            ):
                new = _Evidence(key=key, since=time.time(), budget=budget, answers=accepted[key])
            else:
                continue
            self._settle(key, old, new if new.shows_too_many_errors() else None)

    def _budget(self, key: SourceKey) -> float | None:
        for predictor in (*self._models, *self._models.candidates()):
            if SourceKey.of(predictor, key.source) == key:
                return predictor.manifest.settings.max_error
        return None

    def _settle(self, key: SourceKey, old: _Evidence | None, new: _Evidence | None) -> None:
        self._guards.set_over_budget(key, new and new.since)
        if new == old:
            return
        if new is None:
            del self._stopped[key]
            logger.info("Source %r of %s: its labels meet the budget again", key.source, key.model)
        else:
            self._stopped[key] = new
        if old is None:
            logger.warning("Source %r of %s: its errors are over budget", key.source, key.model)
        write_source_file(self._folder, key, new)


class FlaggedImages(Collector):
    """Does nothing without --flagged-dir."""

    def __init__(
        self, settings: Settings, registry: CollectorRegistry, models: Models, guards: Guards
    ) -> None:
        self._store, self._audit = None, _Audit(models, guards)
        self._models, self._guards, self._sample_rate = models, guards, settings.sample_rate
        if settings.flagged_dir is None:
            return
        root, retention = expanded(settings.flagged_dir).absolute(), settings.flagged_retention
        limits = Limits(settings.max_flagged_bytes, settings.max_flagged_images, retention)
        self._store = Store(root, limits, settings.sample_rate, self._state_of)
        self._doubts = root / "guard"
        guards.inherit(self._doubts)
        self._latest = datetime.now(UTC)
        self._failure: OSError | None = None  # of the last image that was to be written
        self._writer = Writer()
        registry.register(self)

    def start(self) -> None:
        if self._store:
            self._writer.start(self._refresh)

    async def stop(self) -> None:
        """Or its limits would go on deleting from a folder that a later application uses."""
        if self._store:
            await self.catch_up()
            self._writer.stop()

    @property
    def store(self) -> Store:
        if self._store is None:
            raise StoreOffError(
                "This server keeps no flagged images. Start it with --flagged-dir FOLDER."
            )
        return self._store

    def state(self) -> StoreState:
        store, table, failure = self.store, self.store.table, self._failure
        disk_is_full = failure is not None and failure.errno in (errno.ENOSPC, errno.EDQUOT)
        models = defaultdict[str, list[str]](list)
        with table.lock:
            rows = np.flatnonzero(~table["deleted"])
            firsts = table.at(rows[np.unique(table["origin"][rows], return_index=True)[1]])
            for model, source in sorted((each.model, each.source) for each in firsts):
                models[model].append(source)
            return StoreState(
                models=models,
                images=len(rows),
                labelled=int(np.count_nonzero(table["labelled"])),
                is_full=store.is_full() or disk_is_full,
                write_error=failure and (failure.strerror or str(failure)),
                label_retention=store.limits.retention,
                set_aside=store.folder.set_aside,
                sample_rate=self._sample_rate,
            )

    def source_summaries(self, model: str) -> dict[str, SourceSummary]:
        return sample.by_source(self._store.table, self._state_of, model) if self._store else {}

    def fair_sample(self, model: str) -> list[Entry]:
        return sample.fair_sample(self._store.table, model) if self._store else []

    async def catch_up(self) -> bool:
        """With the answers so far, and with other replicas. False if that fails, or takes long."""
        return bool(await self._once_caught_up(lambda: True))

    async def results(self, ids: Sequence[str]) -> dict[str, Prediction]:
        """Of those ids whose images are known to be stored."""
        records = await self._once_caught_up(lambda: {id: self.store.record(id) for id in ids})
        return {id: record.result for id, record in (records or {}).items() if record}

    async def stored_labels(self, ids: Container[str]) -> dict[str, TrueLabel | None]:
        """Of those ids whose images are stored, whichever replica labelled them."""
        if self._store is None:
            return {}
        await self.catch_up()
        with self._store.table.lock:
            return {e.id: e.label for e in self._store.table.entries if e.id in ids}

    async def set_labels(self, changes: Sequence[Change]) -> Sequence[Written | ServiceError]:
        """It waits for as long as the disk takes."""
        if self._store is None or not changes:
            return [Written(was_counted=False, is_repeat=False)] * len(changes)

        def write() -> list[Written | ServiceError]:
            outcomes = self.store.set_labels(changes)
            news = {
                id: bool(label and not label.confirms(id))
                for (id, label, _), outcome in zip(changes, outcomes, strict=True)
                if isinstance(outcome, Written)
            }
            # A first label that confirms changes nothing: an image with none stood as right.
            if any(news.values()) or any(
                isinstance(each, Written) and (each.was_counted or not each.stored)
                for each in outcomes
            ):
                self._judge(news)
            return outcomes

        future = self._writer.submit(write, len(changes) * _LABEL_BYTES)
        failure = StoreUnavailableError(
            "The flagged store is failing, so the feedback is neither stored nor counted. "
            "Check the store's volume, and send it again."
        )
        return (future and await asyncio.wrap_future(future)) or [failure] * len(changes)

    def observe(self, predictor: Predictor, batch: Sequence[Scored]) -> None:
        for scored in batch:
            if scored.original:
                image, result = scored.original
                key = SourceKey.of(predictor, scored.source)
                # No two alike, whatever the clock's steps: the pages turn by time.
                self._latest = max(datetime.now(UTC), self._latest + timedelta(microseconds=1))
                record = partial(
                    Record,
                    time=self._latest,
                    source=key.source,
                    head=key.head,
                    kept_for=_kept_for(scored),
                    sample_rate=scored.sample_rate or 1,
                    source_had_changed=self._guards.changed_since(key) > 0,
                    result=result,
                )
                size = len(image) + len(result["input"] or "")
                lane = "sample" if scored.sample_rate else "other images"
                if not self._writer.submit(partial(self._add, image, record), size, lane):
                    self.store.dropped["slow_disk"] += 1

    def collect(self) -> Iterator[Metric]:
        state, table = self.state(), self.store.table
        with table.lock:
            size = int(table["size"].sum())
        for name, help, value in (
            ("images", "Images in the flagged store.", state.images),
            ("bytes", "Bytes in the flagged store.", size),
            ("labelled_images", "Images in it that have a label.", state.labelled),
            ("set_aside_images", "Images that cannot be read.", state.set_aside),
            ("full", "1 while labelled images fill it, or its disk is full.", state.is_full),
            ("failing", "1 if the last image could not be written.", bool(state.write_error)),
        ):
            yield gauge(f"flagged_store_{name}", help, (), {(): value})
        yield counter(
            "flagged_store_dropped_total",
            "Images that were not stored, or that made room with no label.",
            ("cause",),
            {(cause,): self.store.dropped[cause] for cause in get_args(Cause)},
        )
        values = sample.by_version(table)
        for name, help in (
            ("images", "Images of the random sample in the store."),
            ("labelled_images", "Those of them with a label."),
            ("fair_labels", "Those labels that nobody picked."),
            ("accuracy", "By the fair labels, weighted. With none, by all labels."),
        ):
            yield gauge(f"sample_{name}", help, VERSION, values[name])

    def _state_of(self, model: str, source: str) -> SourceState:
        if serving := next((each for each in self._models if each.name == model), None):
            key = SourceKey.of(serving, source)
            return SourceState(
                key.head,
                self._guards.changed_since(key),
                self._guards.doubt(key).since,
                serving.for_source(source).manifest.previous_head is not None,
            )
        return SourceState()

    def _refresh(self) -> None:
        self.store.refresh()
        self._judge({})
        self._guards.publish(self._doubts)

    def _judge(self, news: dict[str, bool]) -> None:
        accepted, wrong = sample.for_audit(self.store.table)
        self._audit.judge(accepted, wrong | news)

    async def _once_caught_up(self, task: Callable[[], T]) -> T | None:
        def run() -> T:
            self.store.catch_up()
            return task()

        if self._store and (future := self._writer.submit(run)):
            with suppress(TimeoutError):
                return await asyncio.wait_for(asyncio.wrap_future(future), _TIMEOUT_SECONDS)
        return None

    def _add(self, image: bytes, record: Callable[..., Record]) -> None:
        try:
            self.store.add(record(suffix=suffix_of(image)), image)
        except Exception as error:
            self.store.dropped["write_failed"] += 1
            if isinstance(error, OSError):
                self._failure = OSError(*error.args)  # Its traceback would keep the image.
            raise
        self._failure = None


def _kept_for(scored: Scored) -> list[KeptFor]:
    reasons: list[KeptFor] = ["sample"] if scored.sample_rate else []
    if scored.is_flagged:
        reasons.append("flagged")
    elif scored.decision == "review":
        reasons.append("review")
    return reasons
