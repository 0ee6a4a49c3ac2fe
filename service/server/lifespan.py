"""Keeps the backend running, also where no lifespan event reaches the application."""

import asyncio
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager

from starlette.types import ASGIApp, Receive, Scope, Send


class StartOnFirstRequest:
    """A mounted application gets no such event, nor does that of a TestClient outside `with`.

    The backend then runs from the first request until the event loop ends.
    """

    def __init__(
        self, app: ASGIApp, running: Callable[[], AbstractAsyncContextManager[None]]
    ) -> None:
        self._app, self._running = app, running
        self._has_lifespan = False
        self._task: asyncio.Task[None] | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            self._has_lifespan = True
            try:
                return await self._app(scope, receive, send)
            finally:
                self._has_lifespan = False
        if not self._has_lifespan:
            if self._task is None or self._task.done():
                self._started = asyncio.Event()
                self._task = asyncio.create_task(self._run())
            await self._started.wait()
            if self._task.done():
                self._task.result()  # Raises what stopped the start.
        return await self._app(scope, receive, send)

    async def _run(self) -> None:
        try:
            async with self._running():
                self._started.set()
                await asyncio.Future()
        finally:
            self._started.set()
