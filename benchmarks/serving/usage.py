"""Where our server's processor time goes under a load."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from urllib.parse import urljoin
from urllib.request import ProxyHandler, build_opener

from prometheus_client.parser import text_string_to_metric_families

from ..process_table import FRONT_END, cpu_seconds, members, proportional_bytes, role
from .load import Load
from .servers import Server


@dataclass(frozen=True)
class Usage:
    rate: float
    images: float  # with those of the warm-up
    head_batch: float  # the mean
    core_ms: dict[str, float]  # an image, by the role of the process
    client_core_ms: float
    front_ends: int
    front_end_pss: int  # of the largest, in bytes

    @property
    def server_core_ms(self) -> float:
        return sum(self.core_ms.values())


def measure_usage(server: Server, load: Callable[[], Load]) -> Usage:
    """`load` must run in child processes, and leave the server idle."""
    pids = members(server.group)
    with server.awake():
        images_before, batches_before = _scored(server)
        before, client_before = cpu_seconds(pids), _children_seconds()
        rate = load().rate
        after, client = cpu_seconds(pids), _children_seconds() - client_before
        images, batches = _scored(server)
    images -= images_before
    sizes = [proportional_bytes([pid]) for pid in pids if role(pid) == FRONT_END]
    return Usage(
        rate=rate,
        images=images,
        head_batch=images / (batches - batches_before),
        core_ms={name: 1000 * (after[name] - before[name]) / images for name in after},
        client_core_ms=1000 * client / images,
        front_ends=len(sizes),
        front_end_pss=max(sizes, default=0),
    )


def _children_seconds() -> float:
    times = os.times()
    return times.children_user + times.children_system


def _scored(server: Server) -> tuple[float, float]:
    """Images and batches so far."""
    with build_opener(ProxyHandler({})).open(urljoin(server.url, "/metrics"), timeout=60) as reply:
        families = text_string_to_metric_families(reply.read().decode())
    values = {sample.name: sample.value for family in families for sample in family.samples}
    return values["laplace_serve_batch_size_sum"], values["laplace_serve_batch_size_count"]
