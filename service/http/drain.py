"""The end of a server's life, in which clients are moved to another replica."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..base.errors import ShuttingDownError
from .responses import error_response

CUT_OFF = "laplace_serve.cut_off"  # in the disconnect message of one who has outlasted the drain


@dataclass
class Drain:
    has_begun: bool = False  # Requests are still answered, but /readyz fails.
    has_ended: bool = False
    _waits: set[asyncio.Timeout] = field(default_factory=set)

    def end(self) -> None:
        """Wake the requests that wait for their client, to be turned away."""
        self.has_ended = True
        while self._waits:
            self._waits.pop().reschedule(0)

    async def receive(self, receive: Receive) -> Message:
        if not self.has_ended:
            with suppress(TimeoutError):
                async with asyncio.timeout(None) as wait:
                    self._waits.add(wait)
                    try:
                        return await receive()
                    finally:
                        self._waits.discard(wait)
        return {"type": "http.disconnect", CUT_OFF: True}


@dataclass
class DrainMiddleware:
    app: ASGIApp
    drain: Drain

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        has_replied = False

        async def send_reply(message: Message) -> None:
            nonlocal has_replied
            if message["type"] == "http.response.start":
                has_replied = True
                if self.drain.has_begun:
                    message["headers"] = [*message["headers"], (b"connection", b"close")]
            await send(message)

        # Uploads only: a download may use the seconds that are left for the last replies.
        upload = partial(self.drain.receive, receive) if scope["method"] == "POST" else receive
        try:
            return await self.app(scope, upload, send_reply)
        except asyncio.CancelledError:  # Uvicorn's last resort, which it would answer with 500.
            if not self.drain.has_begun:
                raise
            if not has_replied:
                await error_response(scope, ShuttingDownError())(scope, receive, send_reply)
