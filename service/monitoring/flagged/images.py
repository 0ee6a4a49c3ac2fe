"""Hands flagged images and their labels from the event loop to the store."""

import asyncio
import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from typing import TypeVar

from prometheus_client import CollectorRegistry, Counter, Gauge

from ....models.predictor import Predictor
from ....models.results import Prediction
from ...base.settings import Settings
from ...inference.observations import Scored
from .errors import StoreOffError
from .records import Record, TrueLabel, suffix_of
from .store import Store
from .writer import Writer

logger = logging.getLogger(__name__)

# How long a request, or the shutdown, waits for what is queued.
_PATIENCE_SECONDS = 3
_LABEL_BYTES = 512

T = TypeVar("T")


class FlaggedImages:
    """Does nothing without --flagged-dir."""

    def __init__(
        self, settings: Settings, registry: CollectorRegistry, source_label: Callable[[str], str]
    ) -> None:
        self._store, self._source_label = None, source_label
        if settings.flagged_dir is None:
            return
        self._store = store = Store(
            settings.flagged_dir.expanduser().absolute(),
            max_bytes=settings.max_flagged_bytes,
            max_images=settings.max_flagged_images,
            retention=settings.flagged_retention,
        )
        self._writer = Writer(store.refresh)
        Gauge(
            "laplace_serve_flagged_store_images", "Images in the flagged store.", registry=registry
        ).set_function(lambda: store.images)
        Gauge(
            "laplace_serve_flagged_store_bytes", "Bytes in the flagged store.", registry=registry
        ).set_function(lambda: store.size)
        self._dropped = Counter(
            "laplace_serve_flagged_store_dropped_total",
            "Flagged images that were not stored: the disk was slow or failed, or one was too big.",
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

    async def catch_up(self) -> None:
        """Wait, briefly, until the images of the answers so far are on disk."""
        await self._in_turn(lambda: None)

    async def label(self, labels: Mapping[str, TrueLabel]) -> set[str]:
        """The ids whose images are known to be stored with these labels."""

        def write() -> set[str]:
            return {id for id, label in labels.items() if self.store.set_label(id, label)}

        return await self._in_turn(write, len(labels) * _LABEL_BYTES) or set()

    async def _in_turn(self, task: Callable[[], T], size: int = 0) -> T | None:
        if self._store and (future := self._writer.submit(task, size)):
            with suppress(TimeoutError):
                return await asyncio.wait_for(asyncio.wrap_future(future), _PATIENCE_SECONDS)
        return None

    def observe(self, _: Predictor, batch: Sequence[Scored]) -> None:
        for scored in batch:
            if scored.original:
                image, result = scored.original
                source = self._source_label(scored.source)
                write = partial(self._add, image, source, result, datetime.now(UTC))
                if not self._writer.submit(write, len(image) + len(result["input"] or "")):
                    self._dropped.inc()

    def _add(self, image: bytes, source: str, result: Prediction, time: datetime) -> None:
        is_stored = False
        try:
            record = Record(time=time, source=source, suffix=suffix_of(image), result=result)
            is_stored = self.store.add(record, image)
        finally:
            if not is_stored:
                self._dropped.inc()
