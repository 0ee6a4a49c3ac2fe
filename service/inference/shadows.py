"""Scores live images with a second version too, once their replies are known."""

from collections.abc import Callable
from functools import partial
from typing import cast

from ...models.base.errors import ImageError, LaplaceServeError
from ...models.bundle.manifest import INT8_FILE
from ...models.predictor import Predictor
from ...models.results import Prediction
from ..base.errors import ClientLeftError, ServiceError
from ..registry.routing import Route
from .admission import Admission
from .items import Item
from .observations import Answer, Compared, Comparison, Pair
from .scheduler import Scheduler

# For a shadow with a network of its own, which waits until the engine is idle.
_MOST_WAITING, _MOST_WAITING_BYTES = 256, 64 * 2**20


class Shadows:
    """Used from the event loop only."""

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
            twin = Item(route.shadow, None, None, item.options._replace(top_k=0), "shadow")
            twin.moves_guard = has_own_guard
            (item if route.is_canary else twin).is_on_trial = has_own_guard
            if is_shared:
                item.twin = twin
            else:
                twin.image = item.image
            self._waiting, self._waiting_bytes = self._waiting + 1, self._waiting_bytes + size
            item.outcome.add_done_callback(partial(self._start, item, twin))
            twin.outcome.add_done_callback(partial(self._compare, compared, item, twin, size))

    def _start(self, item: Item, twin: Item, _: object) -> None:
        if _answer(item) is None:
            twin.finish(ClientLeftError())
        elif item.twin is None:
            self._scheduler.submit([twin])

    def _compare(self, compared: Compared, item: Item, twin: Item, size: int, _: object) -> None:
        self._waiting, self._waiting_bytes = self._waiting - 1, self._waiting_bytes - size
        is_canary = item.predictor.version == compared.candidate
        first, second = _answer(item), _answer(twin)
        if first and second:
            pair = (second, first) if is_canary else (first, second)
            id, has_taught = (
                cast(Prediction, item.outcome.result())["id"],
                item.has_taught or twin.has_taught,
            )
            self._record(compared, Pair(id, *pair, item.options.source, has_taught))
        elif is_canary and _error_code(item) == ServiceError.code:
            self._record(compared, "failed")
        elif first:
            has_failed = not is_canary and _error_code(twin) in (ServiceError.code, ImageError.code)
            self._record(compared, "failed" if has_failed else "dropped")


def _error_code(item: Item) -> str | None:
    outcome = None if item.outcome.cancelled() else item.outcome.result()
    return outcome.code if isinstance(outcome, LaplaceServeError) else None


def shares_network(first: Predictor, second: Predictor) -> bool:
    return first.preprocessing == second.preprocessing and all(
        first.manifest.files.get(name) == second.manifest.files.get(name)
        for name in ("backbone.onnx", INT8_FILE)
    )


def _answer(item: Item) -> Answer | None:
    if item.outcome.cancelled() or isinstance(result := item.outcome.result(), LaplaceServeError):
        return None
    return Answer(
        result["class_index"],
        result["confidence"],
        item.is_flagged,
        result["decision"],
    )
