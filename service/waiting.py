"""Ties queued items to the HTTP request that waits for them."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from starlette.types import Receive

from ..models.errors import LaplaceServeError
from .core import Core
from .errors import ClientLeftError, DeadlineError
from .items import Item


@contextmanager
def submitted(core: Core, items: Sequence[Item], source: str, receive: Receive) -> Iterator[None]:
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

    async def watch_client() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        abandon(ClientLeftError("The client left before its answer."))

    label = core.metrics.sources.label(source)
    for item in items:
        item.source = label
        if core.keep_originals and isinstance(item.image, bytes):
            item.original = item.image

    loop = asyncio.get_running_loop()
    deadline, watcher = loop.call_later(seconds, expire), loop.create_task(watch_client())
    try:
        core.scheduler.submit(items)
        yield
    finally:
        deadline.cancel()
        watcher.cancel()
        abandon(ClientLeftError("The request ended before its answer."))
        core.metrics.count_image_errors(items)
