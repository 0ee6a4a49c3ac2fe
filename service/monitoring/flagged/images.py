"""Hands kept images and their labels from the event loop to the store."""

import asyncio
import errno
import logging
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import TypeVar, get_args

from prometheus_client import CollectorRegistry
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from ....models.predictor import Predictor
from ....models.results import Prediction
from ...base.errors import ServiceError
from ...base.settings import Settings
from ...inference.guards import Guards, SourceKey
from ...inference.observations import Scored
from ...registry.catalog import Models
from ..metrics.families import VERSION, counter, gauge
from . import summaries
from .audit import Audit
from .errors import StoreOffError, StoreUnavailableError
from .records import Change, Entry, KeptFor, Record, Standing, TrueLabel, Written, suffix_of
from .sample import SourceSummary
from .store import Cause, Limits, Store
from .summaries import StoreState
from .writer import Writer

logger = logging.getLogger(__name__)

# How long a request, or the shutdown, waits for what is queued.
_PATIENCE_SECONDS = 3
_LABEL_BYTES = 512

T = TypeVar("T")


class FlaggedImages(Collector):
    """Does nothing without --flagged-dir."""

    def __init__(
        self, settings: Settings, registry: CollectorRegistry, models: Models, guards: Guards
    ) -> None:
        self._store, self._audit = None, Audit(models, guards)
        self._models, self._guards, self._sample_rate = models, guards, settings.sample_rate
        if settings.flagged_dir is None:
            return
        self._store = Store(
            settings.flagged_dir.expanduser().absolute(),
            Limits(
                settings.max_flagged_bytes, settings.max_flagged_images, settings.flagged_retention
            ),
            settings.sample_rate,
            self._standing,
        )
        self._latest = datetime.now(UTC)
        self._failure: OSError | None = None  # of the last image that was to be written
        self._writer = Writer(self._refresh)
        registry.register(self)
        self._writer.start()
        if not settings.accepted_keys:
            logger.warning(
                "Flagged images are kept with no API key: anyone who can reach the port can see "
                "and delete them. Set --api-key-file."
            )

    @property
    def store(self) -> Store:
        if self._store is None:
            raise StoreOffError(
                "This server keeps no flagged images. Start it with --flagged-dir FOLDER."
            )
        return self._store

    def state(self) -> StoreState:
        if self._store is None:
            return StoreState()
        state, failure = summaries.contents(self._store), self._failure
        state.dropped_by_cause = {cause: self._store.dropped[cause] for cause in get_args(Cause)}
        state.dropped, state.sample_rate = sum(state.dropped_by_cause.values()), self._sample_rate
        if failure:
            state.write_error = failure.strerror or str(failure)
            state.is_full |= failure.errno in (errno.ENOSPC, errno.EDQUOT)
        return state

    def source_summaries(self, model: str, since: float | datetime) -> dict[str, SourceSummary]:
        return summaries.by_source(self._store, model, since) if self._store else {}

    def fair_sample(self, model: str) -> list[Entry]:
        return summaries.fair_sample(self._store, model) if self._store else []

    async def catch_up(self, then: Callable[[], None] = lambda: None) -> None:
        """Wait, briefly, until the images of the answers so far are on disk."""
        await self._in_turn(then)

    async def results(self, ids: Sequence[str]) -> dict[str, Prediction]:
        """Of those ids whose images are known to be stored."""

        def read() -> dict[str, Prediction]:
            self.store.catch_up()
            records = (self.store.record(entry) for entry in map(self.store.get, ids) if entry)
            return {record.result["id"]: record.result for record in records if record}

        return await self._in_turn(read) or {}

    async def stored_labels(self, ids: Container[str]) -> dict[str, TrueLabel | None]:
        """Of those ids whose images are stored, whichever replica labelled them."""
        if self._store is None:
            return {}
        await self._in_turn(self._store.catch_up)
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
            {(cause,): count for cause, count in state.dropped_by_cause.items()},
        )
        versions = summaries.by_version(self.store)
        for name, field, help in (
            ("images", "images", "Images of the random sample in the store."),
            ("labelled_images", "labelled", "Those of them with a label."),
            ("fair_labels", "fair_labels", "Those labels that nobody picked."),
            ("accuracy", "accuracy", "By the fair labels, weighted. With none, by all labels."),
        ):
            values = {key: getattr(each, field) for key, each in versions.items()}
            known = {key: value for key, value in values.items() if value is not None}
            yield gauge(f"sample_{name}", help, VERSION, known)

    def _standing(self, model: str, source: str) -> Standing:
        if serving := next((each for each in self._models if each.name == model), None):
            key = SourceKey.of(serving, source)
            return Standing(
                key.head,
                self._guards.changed_since(key),
                self._guards.doubt(key).since,
                serving.for_source(source).manifest.previous_head is not None,
            )
        return Standing()

    def _refresh(self) -> None:
        self.store.refresh()
        self._judge({})

    def _judge(self, news: dict[str, bool]) -> None:
        accepted, wrong = summaries.for_audit(self.store)
        self._audit.judge(accepted, wrong | news)

    async def _in_turn(self, task: Callable[[], T]) -> T | None:
        if self._store and (future := self._writer.submit(task)):
            with suppress(TimeoutError):
                return await asyncio.wait_for(asyncio.wrap_future(future), _PATIENCE_SECONDS)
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
