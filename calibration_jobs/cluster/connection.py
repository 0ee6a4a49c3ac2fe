"""Join a Ray cluster for the length of a job, plan its workers, and explain what goes wrong."""

import importlib
import logging
import re
import socket
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

from ...models.base.errors import DeviceError, LaplaceServeError, SettingsError, require
from ...models.base.machine import parse_device
from ..base.progress import log

_CONNECT_SECONDS = 5
_HTTP2_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_START = "Start it with `ray start --head`, and give the address that this prints."
# To decode images for one GPU.
_MOST_CPUS_A_GPU = 8


class ClusterError(LaplaceServeError):
    """A Ray cluster cannot be reached, or cannot do the work."""

    code = "cluster_unavailable"


@dataclass(frozen=True)
class Cluster:
    """A worker has one CPU, or one GPU and some CPUs."""

    cpus: int
    workers: int
    device: str  # as a worker names it
    cpus_each: int
    gpus_each: int


@contextmanager
def connect(address: str | None, device: str) -> Iterator[Cluster | None]:
    """None for no address. A connection that the caller has made is used, and left open."""
    if address is None:
        yield None
        return
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", module=r"ray(\.|$)")
        # There is no other way yet to turn Ray's own retries off.
        warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")
        require("ray.data", extra="ray", purpose="--ray")
        import ray
        from ray.exceptions import RayError

        _quiet_console(stack)
        if not ray.is_initialized():
            stack.callback(ray.shutdown)
            _join(ray, address)
        try:
            nodes = [x for x in ray.nodes() if x["Alive"] and x["Resources"].get("CPU", 0) >= 1]
            cluster = plan_workers([node["Resources"] for node in nodes], device)
            _check_installed(ray, nodes)
            counts = len(nodes), cluster.workers, "GPU" if cluster.gpus_each else "CPU"
            log.info("Using Ray: %d node(s), with %d %s worker(s)", *counts)
            yield cluster
        except RayError as error:
            raise ClusterError(
                f"The Ray cluster failed: {_short_message(error)}\nNothing was written. Ray's "
                "logs say more; by default they are in /tmp/ray/session_latest/logs on each node."
            ) from error


def check_reachable(address: str | None) -> None:
    """Call it before any long work. Ray itself would keep trying for minutes."""
    if address is None:
        return
    require("ray", extra="ray", purpose="--ray")
    if address == "auto":
        return
    match = re.fullmatch(r"\[?([\w.:-]+?)\]?:(\d{1,5})", address)
    if not match or int(match[2]) > 65535:
        raise SettingsError(
            f"--ray is {address!r}. Give the head node's HOST:PORT, or auto, and run the command "
            "on a node of the cluster: Ray Data does not work through a ray:// or http:// address."
        )
    try:
        with socket.create_connection((match[1], int(match[2])), _CONNECT_SECONDS) as connection:
            connection.sendall(_HTTP2_GREETING)
            reply = connection.recv(1)
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise ClusterError(f"No Ray cluster answers at {address}: {cause}. {_START}") from None
    if reply in (b"H", b"<"):  # HTTP/1 or a page, where gRPC answers in binary.
        raise ClusterError(
            f"{address} is a web server, perhaps Ray's dashboard. Give the port that `ray start "
            "--head` prints, which is 6379 by default."
        )


def plan_workers(resources: list[dict[str, float]], device: str) -> Cluster:
    device = parse_device(device)
    if device not in ("auto", "cpu", "cuda:0"):
        raise SettingsError(f"Ray picks each worker's GPU. Give --device cuda, not {device}.")
    sizes = [(int(node["CPU"]), int(node.get("GPU", 0))) for node in resources]
    cpus = sum(cpus for cpus, _ in sizes)
    if not cpus:
        raise ClusterError("No node of the Ray cluster offers a CPU. Start a worker node first.")
    with_gpus = [(cpus, gpus) for cpus, gpus in sizes if gpus]
    if device == "cuda:0" and not with_gpus:
        raise DeviceError(
            "No node of the Ray cluster offers a GPU. Add one that does, or use --device cpu."
        )
    if device == "cpu" or not with_gpus:
        return Cluster(cpus, workers=cpus, device="cpu", cpus_each=1, gpus_each=0)
    each = max(min(_MOST_CPUS_A_GPU, *(cpus // gpus for cpus, gpus in with_gpus)), 1)
    workers = sum(min(gpus, cpus // each) for cpus, gpus in with_gpus)
    return Cluster(cpus, workers, device, cpus_each=each, gpus_each=1)


def _short_message(error: BaseException) -> str:
    """Ray's message, without colours and without a worker's traceback."""
    lines = re.sub(r"\x1b\[\d+m", "", str(error)).strip().splitlines() or [repr(error)]
    if any(line.startswith('  File "') for line in lines):
        lines = lines[-1:]
    return " ".join(map(str.strip, lines))


def _join(ray: Any, address: str) -> None:
    try:
        ray.init(address, log_to_driver=False, configure_logging=False)
    except (OSError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        raise ClusterError(
            f"Cannot join a Ray cluster at {address}: {_short_message(error.__cause__ or error)}\n"
            "Run the command on a node of a running cluster, with the same Python and Ray."
        ) from error


def _quiet_console(stack: ExitStack) -> None:
    """Ray's log files still get everything."""
    never = logging.Filter("no logger has this name")
    for name in ("ray", "ray.data"):
        for handler in logging.getLogger(name).handlers:
            if isinstance(handler, logging.StreamHandler):
                handler.addFilter(never)
                stack.callback(handler.removeFilter, never)


def _check_installed(ray: Any, nodes: list[dict[str, Any]]) -> None:
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy as OnNode

    # An inner function travels as code, and so runs where this package is missing.
    @ray.remote(num_cpus=0)
    def installed_version() -> str:
        try:
            importlib.import_module("laplace_serve.calibration_jobs.cluster.workers")
            return version("laplace-serve")
        except ImportError as error:
            return str(error)

    answers = [
        installed_version.options(scheduling_strategy=OnNode(node["NodeID"], soft=False)).remote()
        for node in nodes
    ]
    ours = version("laplace-serve")
    for node, answer in zip(nodes, answers, strict=True):
        try:
            theirs = ray.get(answer)
        except ray.exceptions.RayError:  # The node has just left, and so will get no work.
            continue
        if theirs != ours:
            raise ClusterError(
                f"The Ray node {node['NodeManagerAddress']} lacks laplace-serve {ours} (it "
                f'reports: {theirs}). On every node, run: pip install ".[ray]"'
            )
