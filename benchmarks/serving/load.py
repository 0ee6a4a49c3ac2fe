"""Closed-loop load from wrk, in which every reply must be 200 and name the right class."""

import signal
import subprocess
import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

_SCRIPT = Path(__file__).with_name("client.lua")
_WARM_UP = 1.0
_PATIENCE = 60  # seconds for the last replies


class BenchmarkError(Exception):
    """A run whose figures would mean nothing."""


@dataclass(frozen=True)
class Load:
    rate: float  # replies a second
    latencies: np.ndarray  # seconds


def apply_load(url: str, labels: Mapping[Path, int], connections: int, seconds: float) -> Load:
    """Returns once every request is answered, so the server is left idle."""
    with tempfile.NamedTemporaryFile("w") as listing:
        listing.writelines(f"{label} {file}\n" for file, label in labels.items())
        listing.flush()
        start = time.monotonic() + _WARM_UP
        limit = f"{seconds + _PATIENCE:.0f}s"
        options = [f"-t{connections}", f"-c{connections}", f"-d{limit}", f"--timeout={limit}"]
        arguments = [listing.name, str(connections), str(start + seconds)]
        times = _run(["wrk", *options, f"-s{_SCRIPT}", url, "--", *arguments], connections)
    sent, received = times[times[:, 1].argsort()].T
    counted = received[received > start]
    if np.count_nonzero(counted <= start + seconds) >= connections:
        # Past the deadline, the queue runs empty. That counts only for want of other replies.
        counted = counted[counted <= start + seconds]
    # A slope, since a count depends on whether a whole batch falls just inside the window.
    rate = np.polyfit(counted - start, np.arange(len(counted)), 1)[0]
    # The first requests all arrive together, and some of them meet an empty queue.
    steady = sent > start if (sent > start).any() else slice(None)
    return Load(float(rate), (received - sent)[steady])


def _run(command: list[str], connections: int) -> np.ndarray:
    """When each request was sent and answered."""
    finished, others = [], []
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    ) as wrk:
        try:
            for line in wrk.stdout:
                kind, _, content = line.partition(" ")
                if kind == "fault":
                    raise BenchmarkError(f"A reply was wrong: {content.strip()}")
                (finished if kind == "times" else others).append(content)
                if kind == "times" and len(finished) == connections:
                    wrk.send_signal(signal.SIGINT)
        finally:
            wrk.kill()
    if len(finished) < connections:
        raise BenchmarkError(f"Some requests were never answered. wrk said: {''.join(others)}")
    return np.array(" ".join(finished).split(), float).reshape(-1, 2)
