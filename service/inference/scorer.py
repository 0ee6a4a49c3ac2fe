"""The one way in which the server scores images. /v1, /v2 and jobs all call it."""

import asyncio
import random
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from ...models.base.errors import LaplaceServeError
from ...models.images.memory import Budget
from ...models.predictor import Predictor
from ..base.errors import ClientLeftError, DeadlineError
from ..base.settings import Settings
from ..registry.health import Health
from ..registry.routing import Route
from ..tracing.switch import current_trace
from .admission import Admission
from .capacity import Capacity
from .guards import Guards, SourceKey
from .item_spans import add_spans
from .items import Item, Outcome
from .observations import Recorder
from .options import Options
from .scheduler import Scheduler
from .shadows import Shadows

# Most requests end sooner, and are spared the task that watches for a deadline or a disconnect.
_UNWATCHED_SECONDS = 0.1
# So many of a source's first images in doubt are all sampled: an update's 200, and some to spare.
_IN_DOUBT = 300

Disconnect = Callable[[], Awaitable[object]]  # returns once the caller has left


class Image(NamedTuple):
    input: str | None  # the caller's name for it
    # A file, preprocessed float32 pixels (CHW), or an error that spoils this image only.
    content: bytes | np.ndarray | LaplaceServeError


class Scorer:
    """Used from the event loop only. Live callers hold a ticket of `admission` meanwhile."""

    def __init__(
        self,
        settings: Settings,
        capacity: Capacity,
        admission: Admission,
        health: Health,
        recorder: Recorder,
        budget: Budget,
        guards: Guards,
    ) -> None:
        self.admission = admission
        self._settings, self._recorder, self._guards = settings, recorder, guards
        self.scheduler = Scheduler(
            capacity,
            max_pixels=settings.max_pixels,
            observers=recorder.observers,
            budget=budget,
            health=health,
            guards=guards,
        )
        self._shadows = Shadows(self.scheduler, admission, recorder.compare)

    async def score(
        self,
        images: list[Image],
        route: Route,
        options: Options,
        disconnect: Disconnect = asyncio.Future,
    ) -> list[Outcome]:
        """A result or an error for each image, in order. Empties `images`: see `submit`."""
        with self.submit(images, route, options, disconnect) as items:
            return [await item.outcome for item in items]

    @contextmanager
    def submit(
        self,
        images: list[Image],
        route: Route,
        options: Options,
        disconnect: Disconnect = asyncio.Future,
    ) -> Iterator[list[Item]]:
        """Queue the images. Await their outcomes inside the block, whose end drops the rest.

        `images` is emptied, so that each file is freed once it is decoded. A job's images give
        way to all others, which end with an error at the deadline or the disconnect.
        """
        items = [self._item(image, route, options) for image in images]
        images.clear()
        if route.shadow:
            self._shadows.follow(items, route)
        loop, seconds = asyncio.get_running_loop(), self._settings.request_timeout
        deadline = loop.time() + seconds
        watch: asyncio.TimerHandle | asyncio.Task[None] | None = None

        def start_watching() -> None:
            nonlocal watch
            watch = loop.create_task(self._watch(items, deadline, disconnect))

        trace = current_trace.get()
        if route.traffic != "job":
            watch = loop.call_later(min(seconds, _UNWATCHED_SECONDS), start_watching)
        try:
            self.scheduler.submit(items)
            yield items
        finally:
            _abandon(items, ClientLeftError())
            if watch is not None:
                watch.cancel()
                if trace and trace.is_sampled:
                    add_spans(trace, items)
                if route.traffic == "live":
                    self._count_errors(route.predictor, items)

    def chunk_size(self, predictor: Predictor) -> int:
        """How many images a job should send at once to keep every worker busy."""
        capacity = self.scheduler.capacity
        return min(max(2 * capacity.engine_workers * capacity.batch_size(predictor), 32), 512)

    def _item(self, image: Image, route: Route, options: Options) -> Item:
        item = Item(route.predictor, None, image.input, options, route.traffic)
        if isinstance(image.content, LaplaceServeError):
            item.finish(image.content)
            return item
        item.image, settings = image.content, self._settings
        if (
            settings.flagged_dir
            and route.traffic in ("live", "pinned")
            and isinstance(item.image, bytes)
        ):
            item.original = item.image
            if settings.sample_rate and route.traffic == "live":
                # The rate is set before the image is scored, so its own answer has no say in it.
                key = SourceKey.of(route.predictor, options.source)
                rate = 1 if self._guards.is_among_first(key, _IN_DOUBT) else settings.sample_rate
                item.sample_rate, item.keeps_reviews = rate * (random.random() < rate), True
        return item

    async def _watch(self, items: Sequence[Item], deadline: float, disconnect: Disconnect) -> None:
        try:
            async with asyncio.timeout_at(deadline):
                await disconnect()
            error = ClientLeftError()
        except asyncio.CancelledError:  # Its traceback would keep the predictor in a cycle.
            return
        except TimeoutError:
            error = DeadlineError(
                f"The image was not scored within {self._settings.request_timeout:g} s. "
                "Retry later, or send fewer images at a time."
            )
        _abandon(items, error)

    def _count_errors(self, predictor: Predictor, items: Sequence[Item]) -> None:
        outcomes = (item.outcome.result() for item in items if not item.outcome.cancelled())
        if codes := [each.code for each in outcomes if isinstance(each, LaplaceServeError)]:
            self._recorder.count_image_errors(predictor, items[0].options.source, codes)


def _abandon(items: Sequence[Item], error: LaplaceServeError) -> None:
    for item in items:
        item.finish(error)
