"""A server in a process group of its own, which is paused whenever it is not being measured."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path

from ..process_table import members, proportional_bytes, resident_bytes
from .load import BenchmarkError, Load, apply_load
from .networks import Network

_ROOT = Path(__file__).parents[2]
_PATIENCE = 180  # seconds to start


@dataclass
class Server:
    network: Network
    group: int
    url: str
    start_seconds: float  # from launch to the first prediction
    # Peaks in bytes, over all its processes. RSS counts a shared page in each, and PSS once.
    rss: int = 0
    pss: int = 0

    def measure(self, connections: int, seconds: float) -> Load:
        processes, over = members(self.group), threading.Event()

        def watch_memory() -> None:
            while not over.wait(0.25):
                self.rss = max(self.rss, resident_bytes(processes))

        watcher = threading.Thread(target=watch_memory)
        watcher.start()
        try:
            with self.awake():
                return apply_load(self.url, self.network.labels, connections, seconds)
        finally:
            over.set()
            watcher.join()
            self.pss = max(self.pss, proportional_bytes(processes))  # too costly under load

    @contextmanager
    def awake(self) -> Iterator[None]:
        os.killpg(self.group, signal.SIGCONT)
        try:
            yield
        finally:
            os.killpg(self.group, signal.SIGSTOP)


def exit_on_signals() -> None:
    """As an exception, since paused servers must not outlive us."""
    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, lambda number, _: sys.exit(128 + number))


@contextmanager
def running(
    network: Network, command: Callable[[int], list[str]], route: str, *, on_gpu: bool = False
) -> Iterator[Server]:
    """Start `command(port)`, wait until all its workers are up, and pause it."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("wb") as output:
        began = time.monotonic()
        process = subprocess.Popen(
            command(port),
            stdout=output,
            stderr=output,
            cwd=folder,
            env=_environment(folder, on_gpu),
            start_new_session=True,
        )
        try:
            image = next(iter(network.labels)).read_bytes()
            while not _answers(port, route, image):
                if process.poll() is not None or time.monotonic() - began > _PATIENCE:
                    said = Path(output.name).read_text(errors="replace")[-3000:]
                    raise BenchmarkError(f"{' '.join(command(port))} did not start:\n{said}")
                time.sleep(0.02)
            url = f"http://127.0.0.1:{port}{route}"
            server = Server(network, process.pid, url, time.monotonic() - began)
            _wait_until_quiet(process.pid)
            os.killpg(process.pid, signal.SIGSTOP)
            yield server
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _environment(folder: str, on_gpu: bool) -> dict[str, str]:
    kept = {key: value for key, value in os.environ.items() if not key.startswith("LAPLACE_SERVE_")}
    path = os.pathsep.join(filter(None, [kept.get("PYTHONPATH"), str(_ROOT)]))
    devices = {} if on_gpu else {"CUDA_VISIBLE_DEVICES": ""}
    return kept | devices | {"PYTHONPATH": path, "TMPDIR": folder}


def _answers(port: int, route: str, image: bytes) -> bool:
    with suppress(OSError), closing(HTTPConnection("127.0.0.1", port, timeout=10)) as connection:
        connection.request("POST", route, image, {"Content-Type": "application/octet-stream"})
        return connection.getresponse().status == 200
    return False


def _wait_until_quiet(group: int) -> None:
    """A server may answer while some of its workers are still loading, and so growing."""
    before = 0
    while (now := resident_bytes(members(group))) > before + 100_000:
        before = now
        time.sleep(0.5)
