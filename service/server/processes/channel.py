"""Calls in both directions between the parent and a front end, over a private socket pair."""

import asyncio
import itertools
import logging
import pickle
import socket
from contextlib import suppress
from typing import Any

from ....models.base.errors import LaplaceServeError
from ...base.errors import internal_error

logger = logging.getLogger(__name__)


class PeerGoneError(Exception):
    """The other process has ended."""


class Channel:
    """The peer calls the methods of `handler` by name. Messages are acted on in their order."""

    def __init__(self, handler: object) -> None:
        self.is_open = False
        self._handler, self._numbers = handler, itertools.count(1)
        self._awaited: dict[int, asyncio.Future[Any]] = {}
        self._running: dict[int, asyncio.Task[None]] = {}

    async def open(self, connection: socket.socket) -> None:
        self._loop = asyncio.get_running_loop()
        self._reader, self._writer = await asyncio.open_connection(sock=connection, limit=2**20)
        self.is_open = True

    async def serve(self) -> None:
        """Returns once the peer has gone."""
        try:
            with suppress(asyncio.IncompleteReadError, OSError):
                while True:
                    size = int.from_bytes(await self._reader.readexactly(8))
                    self._act(*pickle.loads(await self._reader.readexactly(size)))
        finally:
            self.is_open = False
            self._writer.close()
            for answer in self._awaited.values():
                if not answer.done():
                    answer.set_result((None, PeerGoneError()))

    def notify(self, method: str, *arguments: Any) -> None:
        """Call a plain method, and wait for nothing."""
        self._send("notify", 0, (method, arguments))

    async def call(self, method: str, *arguments: Any) -> Any:
        """Call a coroutine method. Cancelling this cancels it."""
        if not self.is_open:
            raise PeerGoneError
        number = next(self._numbers)
        answer = self._awaited[number] = self._loop.create_future()
        self._send("call", number, (method, arguments))
        try:
            value, error = await answer
        except asyncio.CancelledError:
            self._send("cancel", number, None)
            raise
        finally:
            del self._awaited[number]
        if error is not None:
            raise error
        return value

    def notify_from_thread(self, method: str, *arguments: Any) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self.notify, method, *arguments)

    def call_from_thread(self, method: str, *arguments: Any) -> Any:
        return asyncio.run_coroutine_threadsafe(self.call(method, *arguments), self._loop).result()

    def _send(self, kind: str, number: int, content: Any) -> None:
        if self.is_open and not self._writer.is_closing():
            data = pickle.dumps((kind, number, content))
            self._writer.writelines([len(data).to_bytes(8), data])

    def _act(self, kind: str, number: int, content: Any) -> None:
        if kind == "notify":
            try:
                getattr(self._handler, content[0])(*content[1])
            except Exception:
                logger.exception("A message between the server's processes failed")
        elif kind == "call":
            self._running[number] = task = self._loop.create_task(self._answer(number, *content))
            task.add_done_callback(lambda _: self._running.pop(number))
        elif kind == "cancel" and number in self._running:
            self._loop.call_soon(self._running[number].cancel)  # after its first step
        elif kind == "answer" and (answer := self._awaited.get(number)) and not answer.done():
            answer.set_result(content)

    async def _answer(self, number: int, method: str, arguments: tuple[Any, ...]) -> None:
        try:
            self._send("answer", number, (await getattr(self._handler, method)(*arguments), None))
        except LaplaceServeError as error:
            self._send("answer", number, (None, error))
        except Exception:
            logger.exception("A call between the server's processes failed")
            self._send("answer", number, (None, internal_error()))
