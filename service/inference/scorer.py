"""The one way in which the server scores images. /v1, /v2 and jobs all call it.

A request first takes a `Ticket` for room in the queue. `Scorer` then submits its images to the
scheduler, with their shadows, and ends them at the deadline.
"""

import asyncio
import random
import time
from array import array
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol, Self

import numpy as np

from ...models.base.errors import ImageError, LaplaceServeError
from ...models.images.memory import Budget
from ...models.predictor import Predictor
from ..base.errors import ClientLeftError, DeadlineError, OverloadedError
from ..base.settings import Settings
from ..registry.catalog import Route
from ..registry.health import Health
from ..tracing import current_trace
from .guards import Guards, SourceKey
from .items import Item, Observer, Options, Outcome
from .scheduler import Capacity, Scheduler
from .shadows import Compared, Comparison, Shadows

if TYPE_CHECKING:
    from ..tracing import Attributes, Trace

# Most requests end sooner, and are spared the task that watches for a deadline or a disconnect.
_UNWATCHED_SECONDS = 0.1
# So many of a source's first images in doubt are all sampled: an update's 200, and some to spare.
_SAMPLED_IN_DOUBT = 300
_MOST_TRACED_IMAGES = 8  # of one request, with up to four spans each

Disconnect = Callable[[], Awaitable[object]]  # returns once the caller has left


class Image(NamedTuple):
    input: str | None  # the caller's name for it
    # A file, preprocessed float32 pixels (CHW), or an error that spoils this image only.
    content: bytes | np.ndarray | LaplaceServeError


class Recorder(Protocol):
    """What scoring tells monitoring."""

    observers: Sequence[Observer]

    def count_image_errors(
        self, predictor: Predictor, source: str, codes: Sequence[str], /
    ) -> None: ...

    def compare(self, compared: Compared, pair: Comparison, /) -> None: ...


class Admission:
    """The bound on what live requests may hold at once. Used from the event loop only."""

    def __init__(self, settings: Settings, table: memoryview | None = None, row: int = 0) -> None:
        """Processes share a `table` of images and bytes, in which each writes only its own row."""
        self.max_images, self.max_bytes = settings.max_queue_images, settings.max_queue_bytes
        table = table or memoryview(array("q", [0, 0]))
        self._images, self._sizes, self._row = table[0::2], table[1::2], row

    @property
    def images(self) -> int:
        return sum(self._images)

    @property
    def size(self) -> int:
        """In bytes."""
        return sum(self._sizes)

    def ticket(self) -> "Ticket":
        """A request's empty share. Refused at once when not one more image fits."""
        self.check(images=1)
        return Ticket(self)

    def check(self, *, images: int = 0, size: int = 0) -> None:
        if self.images + images > self.max_images or self.size + size > self.max_bytes:
            raise self.refusal()

    def refusal(self) -> OverloadedError:
        return OverloadedError(
            f"The server is at capacity, with {self.images} images and {self.size} bytes "
            "in its queue. Retry in a moment, or send fewer requests at a time."
        )

    def add(self, images: int, size: int) -> None:
        self._images[self._row] += images
        self._sizes[self._row] += size

    def clear(self) -> None:
        """For the row of a process that has died."""
        self._images[self._row] = self._sizes[self._row] = 0


@dataclass(slots=True)
class Ticket:
    """What one request holds, all of which is given back when its `with` block ends."""

    admission: Admission
    images: int = 0
    size: int = 0

    def take(self, *, images: int = 0, size: int = 0) -> None:
        # Added before the check, so that two processes cannot both take the last place.
        admission = self.admission
        admission.add(images, size)
        if (images and admission.images > admission.max_images) or (
            size and admission.size > admission.max_bytes
        ):
            admission.add(-images, -size)
            raise admission.refusal()
        self.images += images
        self.size += size

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.admission.add(-self.images, -self.size)
        self.images = self.size = 0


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
            capacity, settings.max_pixels, recorder.observers, budget, health, guards
        )
        self._shadows = Shadows(self.scheduler, recorder.compare)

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
            others = self.admission.images - len(items)
            self._shadows.follow(items, route, is_busy=others >= self.admission.max_images / 2)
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
                    _add_spans(trace, items)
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
                rate = (
                    1
                    if self._guards.is_among_first(key, _SAMPLED_IN_DOUBT)
                    else settings.sample_rate
                )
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
        if codes := [error.code for item in items if (error := item.error())]:
            self._recorder.count_image_errors(predictor, items[0].options.source, codes)


def _abandon(items: Sequence[Item], error: LaplaceServeError) -> None:
    for item in items:
        item.finish(error)


def _add_spans(trace: "Trace", items: Sequence[Item]) -> None:
    """From the times on finished items. A large batch is shown by a few, from first to last."""
    predictor, now = items[0].predictor, time.monotonic()
    trace.describe(
        {
            "laplace_serve.model": predictor.name,
            "laplace_serve.version": predictor.version,
            "laplace_serve.images": len(items),
        }
    )
    engine_calls, last = set[float](), _MOST_TRACED_IMAGES - 1
    for index in {round(n * (len(items) - 1) / last) for n in range(last + 1)}:
        error = items[index].error()
        steps = list(_steps(items[index], index, is_refused=isinstance(error, ImageError)))
        for number, (name, began, ended, attributes) in enumerate(steps, 1):
            if name == "engine":
                if began in engine_calls:  # Images of one batch share its span.
                    continue
                engine_calls.add(began)
            fault = error.code if error and number == len(steps) else None
            trace.add_step(name, began, ended or now, attributes, fault)


def _steps(
    item: Item, index: int, *, is_refused: bool
) -> Iterator[tuple[str, float, float, "Attributes"]]:
    """As far as it came. An end of 0 marks the step in which the request gave it up."""
    image = {"laplace_serve.image": index}
    decode_began, engine_began = item.decode_began, item.engine_began
    decoded = item.decode_seconds and decode_began + item.decode_seconds
    if is_refused and not decode_began:
        return
    yield "queue", item.submitted_at, decode_began, image | {"laplace_serve.waits_for": "decode"}
    if decode_began:
        yield "decode", decode_began, decoded, image
    if decoded and (engine_began or not is_refused):
        yield "queue", decoded, engine_began, image | {"laplace_serve.waits_for": "engine"}
    if engine_began:
        scored = item.inference_seconds and engine_began + item.inference_seconds
        yield "engine", engine_began, scored, {"laplace_serve.batch_size": item.batch_size}
