"""Scores live images with a candidate version too, and pairs its answers with the serving one's.

A shadow never delays a reply, and is the first to give way under load.
"""

from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple, cast

from ...models.base.choices import Decision
from ...models.base.errors import ImageError, LaplaceServeError
from ...models.bundle.manifest import INT8_FILE
from ...models.predictor import Predictor
from ...models.results import Prediction
from ..base.errors import ClientLeftError, ServiceError
from ..registry.catalog import Route
from .items import Item
from .scheduler import Scheduler

# For a shadow with a network of its own, which waits until the engine is idle.
_MOST_WAITING, _MOST_WAITING_BYTES = 256, 64 * 2**20


class Answer(NamedTuple):
    class_index: int
    confidence: float
    is_flagged: bool
    decision: Decision | None


class Pair(NamedTuple):
    """Two versions' answers to one image."""

    id: str  # of the one that the caller got
    serving: Answer
    candidate: Answer
    source: str
    has_taught: bool = False  # The candidate has learnt from this picture.


# "dropped" spares the server, and "failed" is the candidate's fault.
Comparison = Pair | Literal["dropped", "failed"]


class Compared(NamedTuple):
    model: str
    serving: str  # a version, as is the next
    candidate: str


class Shadows:
    """Used from the event loop only.

    With the same network, a shadow needs only its head, and is scored right after the caller's
    batch. With another, it is submitted once the caller's image has its answer.
    """

    def __init__(
        self, scheduler: Scheduler, record: Callable[[Compared, Comparison], None]
    ) -> None:
        self._scheduler, self._record = scheduler, record
        self._waiting = self._waiting_bytes = 0

    def follow(self, items: list[Item], route: Route, *, is_busy: bool) -> None:
        """For items that are about to be submitted."""
        assert route.shadow is not None
        versions = route.predictor.version, route.shadow.version
        compared = Compared(route.predictor.name, *versions[:: -1 if route.is_canary else 1])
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
