"""Child processes, and memory that is shared with them. Linux only.

Not `multiprocessing`: its children run the user's main script again, and its shared memory lives in
/dev/shm, which is small in a container and is left behind by `kill -9`.
"""

import mmap
import os
import pickle
import signal
import subprocess
import sys
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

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


class Child:
    """Runs `function(*arguments)` in a new interpreter, which never outlives this one."""

    def __init__(
        self, role: str, function: Callable[..., object], *arguments: Any, files: Sequence[int] = ()
    ) -> None:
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
            stdin.write(pickle.dumps(sys.path) + pickle.dumps((function, arguments)))


def keep_freed_memory() -> None:
    """Until it has freed a large block, glibc returns each picture's memory to the kernel.

    Getting it back adds 40% to the time that a small photo takes to decode.
    """
    bytearray(2**23)


def run_as_child() -> None:
    function, arguments = pickle.load(sys.stdin.buffer)
    keep_freed_memory()
    function(*arguments)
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
        file = os.memfd_create("laplace-serve")
        weakref.finalize(self, os.close, file)
        os.ftruncate(file, size)
        self.buffer = mmap.mmap(file, size)
        self.handle = MemoryHandle(f"/proc/{os.getpid()}/fd/{file}", size)
