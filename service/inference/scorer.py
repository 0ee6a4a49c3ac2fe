"""The one way in which the server scores images. /v1, /v2 and jobs all call it.

It submits a request's images to the scheduler, with their shadows, and ends them at the deadline.
"""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np

from ...models.base.errors import ImageError, LaplaceServeError
from ...models.bundle.manifest import INT8_FILE
from ...models.images.memory import Budget
from ...models.predictor import Predictor
from ...models.results import Prediction
from ..base.errors import ClientLeftError, DeadlineError, ServiceError
from ..base.settings import Settings
from ..registry.catalog import Route
from ..registry.health import Health
from ..tracing import current_trace
from .capacity import Admission, Capacity
from .guards import Guards, SourceKey
from .items import Answer, Compared, Comparison, Item, Options, Outcome, Pair, Recorder
from .scheduler import Scheduler

if TYPE_CHECKING:
    from ..tracing import Attributes, Trace

# Most requests end sooner, and are spared the task that watches for a deadline or a disconnect.
_UNWATCHED_SECONDS = 0.1
# So many of a source's first images in doubt are all sampled: an update's 200, and some to spare.
_SAMPLED_IN_DOUBT = 300
# For a shadow with a network of its own, which waits until the engine is idle.
_MOST_WAITING, _MOST_WAITING_BYTES = 256, 64 * 2**20
_MOST_TRACED_IMAGES = 8  # of one request, with up to four spans each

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
            capacity, settings.max_pixels, recorder.observers, budget, health, guards
        )
        self._shadows = _Shadows(self.scheduler, admission, recorder.compare)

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


class _Shadows:
    """Scores live images with a second version too, once their replies are known."""

    def __init__(
        self,
        scheduler: Scheduler,
        admission: Admission,
        record: Callable[[Compared, Comparison], None],
    ) -> None:
        self._scheduler, self._admission, self._record = scheduler, admission, record
        self._waiting = self._waiting_bytes = 0

    def follow(self, items: list[Item], route: Route) -> None:
        """For items that are about to be submitted."""
        assert route.shadow is not None
        versions = route.predictor.version, route.shadow.version
        compared = Compared(route.predictor.name, *versions[:: -1 if route.is_canary else 1])
        is_busy = self._admission.images - len(items) >= self._admission.max_images / 2
        is_shared = shares_network(route.predictor, route.shadow)
        source = items[0].options.source
        has_own_guard = route.shadow.head_version(source) != route.predictor.head_version(source)
        for item in items:
            if item.image is None:
                continue
            size = len(item.image) if isinstance(item.image, bytes) else item.image.nbytes
            is_full = (
                self._waiting >= _MOST_WAITING or self._waiting_bytes + size > _MOST_WAITING_BYTES
            )
            if is_busy or (is_full and not is_shared):
                self._record(compared, "dropped")
                continue
            shadow = Item(route.shadow, None, None, item.options._replace(top_k=0), "shadow")
            shadow.moves_guard = has_own_guard
            (item if route.is_canary else shadow).is_on_trial = has_own_guard
            if is_shared:
                item.shadow = shadow
            else:
                shadow.image = item.image
            self._waiting, self._waiting_bytes = self._waiting + 1, self._waiting_bytes + size
            item.outcome.add_done_callback(partial(self._start, item, shadow))
            shadow.outcome.add_done_callback(partial(self._compare, compared, item, shadow, size))

    def _start(self, item: Item, shadow: Item, _: object) -> None:
        if _answer(item) is None:
            shadow.finish(ClientLeftError())
        elif item.shadow is None:
            self._scheduler.submit([shadow])

    def _compare(self, compared: Compared, item: Item, shadow: Item, size: int, _: object) -> None:
        self._waiting, self._waiting_bytes = self._waiting - 1, self._waiting_bytes - size
        is_canary = item.predictor.version == compared.candidate
        first, second = _answer(item), _answer(shadow)
        if first and second:
            pair = (second, first) if is_canary else (first, second)
            id = cast(Prediction, item.outcome.result())["id"]
            has_taught = item.has_taught or shadow.has_taught
            self._record(compared, Pair(id, *pair, item.options.source, has_taught))
        elif first or is_canary:
            error = (item if is_canary else shadow).error()
            faults = [ServiceError.code] if is_canary else [ServiceError.code, ImageError.code]
            if error and error.code in faults:
                self._record(compared, "failed")
            elif first:
                self._record(compared, "dropped")


def shares_network(first: Predictor, second: Predictor) -> bool:
    return first.preprocessing == second.preprocessing and all(
        first.manifest.files.get(name) == second.manifest.files.get(name)
        for name in ("backbone.onnx", INT8_FILE)
    )


def _answer(item: Item) -> Answer | None:
    if item.outcome.cancelled() or isinstance(result := item.outcome.result(), LaplaceServeError):
        return None
    return Answer(result["class_index"], result["confidence"], item.is_flagged, result["decision"])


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
