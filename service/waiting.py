"""Ties queued items to the HTTP request that waits for them."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from starlette.types import Scope

from ..models.base.errors import LaplaceServeError
from .core import Core
from .errors import ClientLeftError, DeadlineError
from .items import Item

# In each request's scope: a future that is done once its connection has closed.
CLOSED = "laplace_serve.closed"


@contextmanager
def submitted(core: Core, items: Sequence[Item], source: str, scope: Scope) -> Iterator[None]:
    """Queue the items of a request whose body has been read, and await them inside this block.

    Those still unanswered at the deadline, or when the client leaves, end with that error.
    """
    seconds = core.settings.request_timeout

    def abandon(error: LaplaceServeError) -> None:
        for item in items:
            item.finish(error)

    def expire() -> None:
        abandon(
            DeadlineError(
                f"The image was not scored within {seconds:g} s. "
                "Retry later, or send fewer images at a time."
            )
        )

    def client_left(_: object) -> None:
        abandon(ClientLeftError("The client left before its answer."))

    label = core.metrics.sources.label(source)
    for item in items:
        item.source = label
        if core.keep_originals and isinstance(item.image, bytes):
            item.original = item.image

    deadline = asyncio.get_running_loop().call_later(seconds, expire)
    scope[CLOSED].add_done_callback(client_left)  # Cheaper than a task that awaits `receive`.
    try:
        core.scheduler.submit(items)
        yield
    finally:
        deadline.cancel()
        scope[CLOSED].remove_done_callback(client_left)
        abandon(ClientLeftError("The request ended before its answer."))
        core.metrics.count_image_errors(items)
