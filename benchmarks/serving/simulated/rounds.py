"""Measure each server and the decoders in turn, round after round."""

import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np

from laplace_serve.calibration_jobs.base.progress import log

from ..decoding import decoding_rate
from ..load import apply_load
from ..networks import Network
from ..servers import Server, running
from ..usage import Usage, measure_usage
from .bundle import RECORDING

# Of the seconds under load.
_ONE_CLIENT_SHARE, _DECODING_SHARE = 0.3, 0.5


class Turn(NamedTuple):
    usage: Usage
    device_batch: float  # the mean, without padding
    one_client: float  # the median, in seconds
    decoding_rate: float  # in the same round


def measure(
    network: Network,
    counts: Sequence[int],
    *,
    decoders: int,
    connections: int,
    rounds: int,
    seconds: float,
    options: Sequence[str],
) -> dict[int, list[Turn]]:
    """By the number of processes."""
    turns: dict[int, list[Turn]] = {count: [] for count in counts}
    with ExitStack() as stack:
        servers = {n: stack.enter_context(_simulated(network, n, options)) for n in turns}
        for number in range(rounds):
            ceiling = decoding_rate(
                network.bundle, list(network.labels), decoders, seconds * _DECODING_SHARE
            )
            for count, (server, batches) in servers.items():
                load = partial(apply_load, server.url, network.labels, connections, seconds)
                before = batches.item()
                usage = measure_usage(server, load)
                device_batch = usage.images / (batches.item() - before)
                alone = server.measure(1, seconds * _ONE_CLIENT_SHARE).latencies
                turns[count].append(Turn(usage, device_batch, float(np.median(alone)), ceiling))
                log.info("Round %d, --processes %d: %.0f a second", number + 1, count, usage.rate)
    return turns


@contextmanager
def _simulated(
    network: Network, processes: int, options: Sequence[str]
) -> Iterator[tuple[Server, np.ndarray]]:
    """A server, and the number of batches that its device has run."""
    with tempfile.NamedTemporaryFile() as file:
        batches = np.memmap(file.name, np.int64, "w+", shape=1)
        command = [sys.executable, "-m", f"{__package__}.server", str(network.folder / RECORDING)]
        command += [file.name, "serve", str(network.bundle), f"--processes={processes}"]
        command += ["--device=cuda", "--precision=float16", "--state-dir=state", *options]
        command += ["--host=127.0.0.1", "--port"]
        with running(network, lambda port: [*command, str(port)], "/v1/predict") as server:
            yield server, batches
