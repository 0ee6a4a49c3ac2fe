"""Child processes, the calls between them, and their memory. Linux only.

A call names a method of the object that the other process serves, as in
`channel.call(FrontEnd.score, lease, images)`, so its arguments and its result are type-checked.
`Channel` makes such calls from a thread, and `AsyncChannel` from an event loop.

Not `multiprocessing`'s processes or shared memory: its children run the user's main script again,
and its memory lives in /dev/shm, which is small in a container and is left behind by `kill -9`.
"""

import asyncio
import ctypes
import gc
import itertools
import logging
import mmap
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, Concatenate, Generic, NamedTuple, ParamSpec, TypeVar

logger = logging.getLogger(__name__)

ARE_SUPPORTED = sys.platform == "linux"

# A terminal or an init system signals every process, and only the parent knows when to stop.
_CHILD = f"""
import pickle, signal, sys
signal.signal(signal.SIGINT, signal.SIG_IGN)
signal.signal(signal.SIGTERM, signal.SIG_IGN)
sys.path[:] = pickle.load(sys.stdin.buffer)
from {__name__} import run_as_child
run_as_child()
"""
# The processes are the parallelism, so BLAS needs no threads, and glibc no heap for each thread.
_ONE_CORE = {"OPENBLAS_NUM_THREADS": "1", "MALLOC_ARENA_MAX": "1"}
_ALIGNMENT = 64
# From malloc.h, with the values to which glibc raises them itself once large blocks are freed.
_TRIM_THRESHOLD, _DEFAULT_TRIM = -1, 64 * 2**20
_MMAP_THRESHOLD, _DEFAULT_MMAP = -3, 32 * 2**20
_libc: Any = ctypes.CDLL(None, use_errno=True) if ARE_SUPPORTED else None
_glibc = _libc if hasattr(_libc, "malloc_trim") else None
_MFD_CLOEXEC = 1
_heap_lock = threading.Lock()

Peer = TypeVar("Peer")  # the object that the other process serves
P = ParamSpec("P")
R = TypeVar("R")
# From what a method raised to what its caller is to get, which must survive a pickle.
ErrorMapper = Callable[[Exception], Exception]


class Child:
    """Runs `main` in a new interpreter, which never outlives this one."""

    def __init__(self, role: str, main: Callable[[], object], files: Sequence[int] = ()) -> None:
        """`role` shows in the list of processes. The child inherits `files` under their numbers."""
        theirs, ours = os.pipe()
        # Blocked until the child ignores them, since it inherits the mask.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGTERM])
        try:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", _CHILD, f"laplace-serve {role}"],
                stdin=subprocess.PIPE,
                pass_fds=[*files, theirs],
                env=os.environ | _ONE_CORE,
            )
            _kill_when_closed(theirs, self.process.pid)
        except BaseException:
            os.close(ours)
            raise
        finally:
            os.close(theirs)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        self.kill = weakref.finalize(self, _kill, self.process, ours)
        assert self.process.stdin is not None
        # Its owner learns of a death from `files`.
        with suppress(BrokenPipeError), self.process.stdin as stdin:
            stdin.write(pickle.dumps(sys.path) + pickle.dumps(main))


def run_as_child() -> None:
    main = pickle.load(sys.stdin.buffer)
    keep_freed_memory()
    main()
    os._exit(0)  # Threads that wait for work must not hold the process.


def _kill_when_closed(read_end: int, pid: int) -> None:
    """Have the kernel kill `pid`, even if it is stopped or stuck, once the pipe has no writer.

    Not PR_SET_PDEATHSIG, which fires as soon as the thread that started the child ends.
    """
    import fcntl

    fcntl.fcntl(read_end, fcntl.F_SETOWN, pid)
    fcntl.fcntl(read_end, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(read_end, fcntl.F_SETFL, os.O_ASYNC)


def _kill(process: "subprocess.Popen[bytes]", write_end: int) -> None:
    process.kill()
    os.close(write_end)
    with suppress(subprocess.TimeoutExpired):  # It is stuck in a driver.
        process.wait(5)


class PeerGoneError(Exception):
    """The other process has ended."""


class _Call(NamedTuple):
    method: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def on(self, served: object) -> Any:
        return self.method(served, *self.args, **self.kwargs)


class _Answer(NamedTuple):
    value: Any
    error: Exception | None = None

    def result(self) -> Any:
        if self.error is not None:
            raise self.error
        return self.value


class Channel(Generic[Peer]):
    """Blocking calls, one at a time. During one, the peer may call `served` back."""

    def __init__(
        self, connection: Connection, served: object = None, map_error: ErrorMapper = lambda e: e
    ) -> None:
        self.is_idle = True  # False during a call, and for good if one broke off
        self._connection, self._served, self._map_error = connection, served, map_error

    def call(
        self, method: Callable[Concatenate[Peer, P], R], *args: P.args, **kwargs: P.kwargs
    ) -> R:
        """Raises what the method raises, or PeerGoneError."""
        self.is_idle = False
        self._send(_Call(method, args, kwargs))
        while isinstance(message := self._receive(), _Call):
            self._answer(message)
        self.is_idle = True
        return message.result()

    def serve(self) -> None:
        """Answer calls until the peer has gone."""
        with suppress(PeerGoneError):
            while True:
                self._answer(self._receive())

    def _answer(self, call: _Call) -> None:
        try:
            answer = _Answer(call.on(self._served))
        except Exception as error:
            answer = _Answer(None, self._map_error(error).with_traceback(None))
        self._send(answer)

    def _send(self, message: _Call | _Answer) -> None:
        try:
            self._connection.send_bytes(pickle.dumps(message))
        except OSError:
            raise PeerGoneError from None

    def _receive(self) -> Any:
        try:
            return pickle.loads(self._connection.recv_bytes())
        except (EOFError, OSError):
            raise PeerGoneError from None


class AsyncChannel(Generic[Peer]):
    """Many calls at once, in both directions. They begin in the order in which they were made.

    Each message goes with its call's number: 0 if no answer is wanted. None cancels that call.
    """

    def __init__(self, served: object, map_error: ErrorMapper) -> None:
        self.is_open = False
        self._served, self._map_error, self._numbers = served, map_error, itertools.count(1)
        self._awaited: dict[int, asyncio.Future[_Answer]] = {}
        self._running: dict[int, asyncio.Task[None]] = {}

    async def open(self, connection: socket.socket) -> None:
        self._loop = asyncio.get_running_loop()
        self._reader, self._writer = await asyncio.open_connection(sock=connection, limit=2**20)
        self.is_open = True

    async def serve(self) -> None:
        """Act on messages until the peer has gone."""
        try:
            with suppress(asyncio.IncompleteReadError, OSError):
                while True:
                    size = int.from_bytes(await self._reader.readexactly(8))
                    self._act(*pickle.loads(await self._reader.readexactly(size)))
        finally:
            self.is_open = False
            self._writer.close()
            for number in self._awaited:
                self._act(number, _Answer(None, PeerGoneError()))

    async def call(
        self,
        method: Callable[Concatenate[Peer, P], Awaitable[R]],
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> R:
        """Raises what the method raises, or PeerGoneError. Cancelling this cancels the method."""
        if not self.is_open:
            raise PeerGoneError
        number = next(self._numbers)
        answer = self._awaited[number] = self._loop.create_future()
        self._send(number, _Call(method, args, kwargs))
        try:
            return (await answer).result()
        except asyncio.CancelledError:
            self._send(number, None)
            raise
        finally:
            del self._awaited[number]

    def notify(
        self, method: Callable[Concatenate[Peer, P], None], *args: P.args, **kwargs: P.kwargs
    ) -> None:
        """Call a plain method, and wait for nothing."""
        self._send(0, _Call(method, args, kwargs))

    def call_from_thread(
        self,
        method: Callable[Concatenate[Peer, P], Awaitable[R]],
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> R:
        call = self.call(method, *args, **kwargs)
        return asyncio.run_coroutine_threadsafe(call, self._loop).result()

    def notify_from_thread(
        self, method: Callable[Concatenate[Peer, P], None], *args: P.args, **kwargs: P.kwargs
    ) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._send, 0, _Call(method, args, kwargs))

    def _send(self, number: int, message: _Call | _Answer | None) -> None:
        if self.is_open and not self._writer.is_closing():
            data = pickle.dumps((number, message))
            self._writer.writelines([len(data).to_bytes(8), data])

    def _act(self, number: int, message: _Call | _Answer | None) -> None:
        match message:
            case _Call() if number:
                self._running[number] = task = self._loop.create_task(self._answer(number, message))
                task.add_done_callback(lambda _: self._running.pop(number))
            case _Call():
                try:
                    message.on(self._served)
                except Exception:
                    logger.exception("A message between processes failed")
            case _Answer() if (answer := self._awaited.get(number)) and not answer.done():
                answer.set_result(message)
            case None if number in self._running:
                self._loop.call_soon(self._running[number].cancel)  # after its first step

    async def _answer(self, number: int, call: _Call) -> None:
        try:
            self._send(number, _Answer(await call.on(self._served)))
        except Exception as error:
            self._send(number, _Answer(None, self._map_error(error)))


class MemoryHandle(NamedTuple):
    """For another process, which must open it while the `SharedMemory` is alive."""

    path: str
    size: int

    def open(self, *, writable: bool = True) -> mmap.mmap:
        with open(self.path, "r+b" if writable else "rb") as file:  # noqa: PTH123
            access = mmap.ACCESS_WRITE if writable else mmap.ACCESS_READ
            return mmap.mmap(file.fileno(), self.size, access=access)


class SharedMemory:
    """Zeroed, and with no name: the kernel frees it with the last process that holds it."""

    def __init__(self, size: int) -> None:
        # Not os.memfd_create, which a Python built for older systems lacks, as conda's is.
        if (file := _libc.memfd_create(b"laplace-serve", _MFD_CLOEXEC)) < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        weakref.finalize(self, os.close, file)
        os.ftruncate(file, size)
        self.buffer = mmap.mmap(file, size)
        self.handle = MemoryHandle(f"/proc/{os.getpid()}/fd/{file}", size)
        self.own_path = f"/proc/self/fd/{file}"  # In a sandbox, /proc may have other process ids.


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

    def __init__(self, content: object) -> None:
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


def keep_freed_memory() -> None:
    """Until it has freed a large block, glibc returns each picture's memory to the kernel.

    Getting it back adds 40% to the time that a small photo takes to decode.
    """
    bytearray(2**23)


def give_back_memory() -> None:
    """Collect garbage, and return what glibc keeps of it: a container's limit counts that too."""
    gc.collect()
    if _glibc:
        _glibc.malloc_trim(0)


def trim_own_heap() -> None:
    """Return what this thread has freed. `malloc_trim` alone would leave up to 64 MiB of it."""
    if _glibc:
        with _heap_lock:
            _glibc.mallopt(_MMAP_THRESHOLD, _DEFAULT_MMAP)
            _glibc.mallopt(_TRIM_THRESHOLD, 0)
            bytearray(2**17)  # Only freeing 64 KiB or more makes glibc look at the heap's end.
            _glibc.mallopt(_TRIM_THRESHOLD, _DEFAULT_TRIM)
        _glibc.malloc_trim(0)
