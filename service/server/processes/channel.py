"""Calls in both directions between the parent and a front end, over a private socket pair.

What the server's processes keep in memory that all of them read.
"""

import asyncio
import itertools
import logging
import pickle
import socket
from contextlib import suppress
from mmap import mmap
from typing import Any, NamedTuple

from ....models.base.errors import LaplaceServeError
from ....models.base.processes import MemoryHandle, SharedMemory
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


_ALIGNMENT = 64


class Counters:
    """Each number has one writer, so there is no lock that a killed process could leave shut."""

    def __init__(self, memory: mmap, front_ends: int) -> None:
        numbers = memoryview(memory).cast("q")
        self.generation = numbers[:1]  # rises whenever a name may mean another predictor
        self.closed_connections = numbers[1 : 1 + front_ends]
        self.queue = numbers[1 + front_ends :]  # a row for each front end, and then the parent's

    @staticmethod
    def size(front_ends: int) -> int:
        return 8 * (1 + front_ends + 2 * (front_ends + 1))


class ObjectHandle(NamedTuple):
    memory: MemoryHandle
    parts: list[slice]

    def load(self) -> Any:
        """Its arrays are read-only views of the shared memory."""
        memory = memoryview(self.memory.open(writable=False))
        pickled, *arrays = (memory[part] for part in self.parts)
        return pickle.loads(pickled, buffers=arrays)


class SharedObject:
    """One copy of an object's arrays for all processes, in memory and in the processor's cache."""

    def __init__(self, content: Any) -> None:
        arrays: list[pickle.PickleBuffer] = []
        pieces = [memoryview(pickle.dumps(content, 5, buffer_callback=arrays.append))]
        pieces += [array.raw() for array in arrays]
        rooms = (-(-len(piece) // _ALIGNMENT) * _ALIGNMENT for piece in pieces)
        *starts, size = itertools.accumulate(rooms, initial=0)
        parts = [slice(at, at + len(piece)) for at, piece in zip(starts, pieces, strict=True)]
        self._memory = SharedMemory(size)
        for part, piece in zip(parts, pieces, strict=True):
            self._memory.buffer[part] = piece
        self.handle = ObjectHandle(self._memory.handle, parts)
