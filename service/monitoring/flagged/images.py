"""Hands kept images and their labels from the event loop to the store."""

import asyncio
import logging
from collections.abc import Callable, Container, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import TypeVar

from prometheus_client import CollectorRegistry, Counter, Gauge

from ....models.predictor import Predictor
from ....models.results import Prediction
from ...base.settings import Settings
from ...inference.observations import Scored
from .audit import Audit
from .errors import StoreOffError, StoreUnavailableError
from .records import Earlier, Entry, KeptFor, Record, TrueLabel, suffix_of
from .sample_accuracy import SampleAccuracy
from .store import Store
from .writer import Writer

logger = logging.getLogger(__name__)

# How long a request, or the shutdown, waits for what is queued.
_PATIENCE_SECONDS = 3
_LABELS_SECONDS = 10
_LABEL_BYTES = 512

T = TypeVar("T")


class FlaggedImages:
    """Does nothing without --flagged-dir."""

    def __init__(self, settings: Settings, registry: CollectorRegistry, audit: Audit) -> None:
        self._store, self._audit = None, audit
        if settings.flagged_dir is None:
            return
        self._store = store = Store(
            settings.flagged_dir.expanduser().absolute(),
            max_bytes=settings.max_flagged_bytes,
            max_images=settings.max_flagged_images,
            retention=settings.flagged_retention,
        )
        self._accuracy = SampleAccuracy(store.sample)
        registry.register(self._accuracy)
        self._latest = datetime.now(UTC)
        self._writer = Writer(self._refresh)
        Gauge(
            "laplace_serve_flagged_store_images", "Images in the flagged store.", registry=registry
        ).set_function(lambda: store.images)
        Gauge(
            "laplace_serve_flagged_store_bytes", "Bytes in the flagged store.", registry=registry
        ).set_function(lambda: store.size)
        self._dropped = Counter(
            "laplace_serve_flagged_store_dropped_total",
            "Images that were not stored: the disk was slow or failed, or one was too big.",
            registry=registry,
        )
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

    def sampled(self, model: str) -> list[tuple[Entry, bool | None]]:
        return self._accuracy.of_model(model) if self._store else []

    async def catch_up(self) -> None:
        """Wait, briefly, until the images of the answers so far are on disk."""
        await self._in_turn(lambda: None)

    async def results(self, ids: Sequence[str]) -> dict[str, Prediction]:
        """Of those ids whose images are known to be stored."""

        def read() -> dict[str, Prediction]:
            return {id: record.result for id in ids if (record := self.store.record(id))}

        return await self._in_turn(read) or {}

    async def stored_labels(self, ids: Container[str]) -> dict[str, TrueLabel | None]:
        """Of those ids whose images are stored, whichever replica labelled them."""
        if self._store is None:
            return {}
        # Not in the writer's turn: it reads a file for each, and new images would wait.
        with suppress(TimeoutError, OSError):
            read = asyncio.to_thread(self._store.labels_of, ids)
            return await asyncio.wait_for(read, _LABELS_SECONDS)
        logger.warning("The flagged store is slow or failing, so a verdict may lack its labels")
        return {}

    async def label(self, labels: Sequence[tuple[str, TrueLabel]]) -> list[Earlier | None]:
        """For each id, None unless its image is known to be stored with this label."""

        def write() -> list[Earlier | None]:
            earlier = [self.store.set_label(id, label) for id, label in labels]
            for id, _ in labels:
                self._accuracy.read(id)
            self._judge({id: not label.confirms(id) for id, label in labels})
            return earlier

        return await self._in_turn(write, len(labels) * _LABEL_BYTES) or [None] * len(labels)

    async def unlabel(self, id: str) -> None:
        def write() -> bool:
            self.store.remove_label(id)
            self._accuracy.read(id)
            self._judge({id: False})
            return True

        if self._store and not await self._in_turn(write):
            raise StoreUnavailableError(
                "The flagged store is slow or failing, so the label may still be in it. "
                "Try again, and check its volume."
            )

    def _refresh(self) -> None:
        self.store.refresh()
        self._accuracy.follow_other_replicas()
        self._judge({})

    def _judge(self, news: dict[str, bool]) -> None:
        self._audit.judge(self.store.sample.entries(), self._accuracy.errors() | news)

    async def _in_turn(self, task: Callable[[], T], size: int = 0) -> T | None:
        if self._store and (future := self._writer.submit(task, size)):
            with suppress(TimeoutError):
                return await asyncio.wait_for(asyncio.wrap_future(future), _PATIENCE_SECONDS)
        return None

    def observe(self, predictor: Predictor, batch: Sequence[Scored]) -> None:
        for scored in batch:
            if scored.original:
                image, result = scored.original
                source, head = scored.source, predictor.head_version(scored.source)
                # No two alike, whatever the clock's steps: the pages turn by time.
                self._latest = max(datetime.now(UTC), self._latest + timedelta(microseconds=1))
                record = partial(Record, time=self._latest, source=source, head=head, result=result)
                write = partial(self._add, image, record, _kept_for(scored))
                size = len(image) + len(result["input"] or "")
                lane = "sample" if scored.is_sampled else "other images"
                if not self._writer.submit(write, size, lane):
                    self._dropped.inc()

    def _add(self, image: bytes, record: Callable[..., Record], kept_for: list[KeptFor]) -> None:
        is_stored = False
        try:
            is_stored = self.store.add(record(suffix=suffix_of(image)), image, kept_for)
        finally:
            if not is_stored:
                self._dropped.inc()


def _kept_for(scored: Scored) -> list[KeptFor]:
    reasons: list[KeptFor] = ["sample"] if scored.is_sampled else []
    if scored.is_flagged:
        reasons.append("flagged")
    elif scored.decision == "review":
        reasons.append("review")
    return reasons
