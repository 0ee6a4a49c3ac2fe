"""What a cluster offers, and whether its nodes can do the work."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ...models.base.errors import DeviceError, SettingsError
from ...models.engines.devices import parse_device
from ..base.progress import log
from .errors import ClusterError

# To decode images for one GPU.
_MOST_CPUS_A_GPU = 8


@dataclass(frozen=True)
class Cluster:
    """A worker has one CPU, or one GPU and some CPUs."""

    cpus: int
    workers: int
    device: str  # as a worker names it
    cpus_each: int
    gpus_each: int


def inspect_cluster(device: str) -> Cluster:
    nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU", 0) >= 1]
    cluster = plan_workers([node["Resources"] for node in nodes], device)
    _check_installed(nodes)
    kind = "GPU" if cluster.gpus_each else "CPU"
    log.info("Using Ray: %d node(s), with %d %s worker(s)", len(nodes), cluster.workers, kind)
    return cluster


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


def _check_installed(nodes: list[dict[str, Any]]) -> None:
    ask: Any = ray.remote(num_cpus=0)(_installed_version())
    answers = [
        ask.options(
            scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        ).remote()
        for node in nodes
    ]
    ours = version("laplace-serve")
    for node, answer in zip(nodes, answers, strict=True):
        try:
            theirs = ray.get(answer)
        except RayError:  # The node has just left, and so will get no work.
            continue
        if theirs != ours:
            raise ClusterError(
                f"The Ray node {node['NodeManagerAddress']} lacks laplace-serve {ours} (it "
                f'reports: {theirs}). On every node, run: pip install ".[ray]"'
            )


def _installed_version() -> Callable[[], str]:
    # An inner function travels as code, and so runs where this package is missing.
    def report() -> str:
        import importlib.metadata

        try:
            importlib.import_module("laplace_serve.calibration_jobs.cluster.workers")
            return importlib.metadata.version("laplace-serve")
        except ImportError as error:
            return str(error)

    return report
