"""Run a job over the shards of a data set with Ray Data."""

import os
import pickle
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

import ray
import ray.data
from ray.cloudpickle import cloudpickle

from ...models.engines import Engine
from ...models.errors import DataError, ImageError, LaplaceServeError
from ...models.pipeline import Pace
from ..data.dataset import Dataset, Item
from ..data.stores import PLACE_VARIABLES
from ..progress import log
from .nodes import Cluster
from .shards import SHARE_THE_DATA, Shard, ShardReader, cut

# Machines come and go, but an image that kills every worker must end the job.
_RETRIES = 5


class Job(Protocol):
    """Made on the driver, and copied to each worker."""

    def start(self, device: str, threads: int) -> Engine: ...

    def run(self, shard: Shard, items: Iterator[Item]) -> tuple[Any, Any]:
        """A note for the driver, and a product that stays in the cluster until it is fetched."""
        ...


@dataclass
class _Report:
    node: str
    engine: str = ""
    note: Any = None
    unopened: list[int] = field(default_factory=list)
    error: LaplaceServeError | None = None


def run_job(cluster: Cluster, job: Job, dataset: Dataset) -> Iterator[tuple[Any, Any]]:
    """Each shard's note, and a reference to its product: once each, and in order."""
    shards = [{"shard": pickle.dumps(shard)} for shard in cut(dataset, cluster.workers)]
    inputs = ray.data.from_items(shards, override_num_blocks=len(shards))
    context = inputs.context
    context.execution_options.preserve_order = True
    context.enable_progress_bars = context.print_on_execution_start = False
    place = {name: os.environ[name] for name in PLACE_VARIABLES if name in os.environ}
    outputs = inputs.map_batches(
        _Worker,
        # Pickled, a reference lasts as long as the connection, so that workers can restart.
        fn_constructor_args=(cloudpickle.dumps(ray.put(pickle.dumps(job))), cluster, place),
        batch_size=1,
        batch_format="pyarrow",
        compute=ray.data.ActorPoolStrategy(
            min_size=1, initial_size=min(cluster.workers, len(shards)), max_size=len(shards)
        ),
        num_cpus=cluster.cpus_each,
        num_gpus=cluster.gpus_each,
        max_task_retries=_RETRIES,
    )
    del shards
    engines = set()
    for bundle in outputs.iter_internal_ref_bundles():
        for block in bundle.block_refs:
            report: _Report = ray.get(_fetch_report.remote(block))
            _check(report, dataset)
            if report.engine not in engines:
                engines.add(report.engine)
                log.info("Workers are running on %s", report.engine)
            yield report.note, block


def worker_pace(engine: Engine) -> Pace:
    """A CPU worker has one core, and the node's other cores belong to other workers."""
    pace = Pace.for_one_thread(engine)
    return pace._replace(calls=1) if engine.device == "cpu" else pace


def product_of(block: Any) -> Any:
    return _unpacked(block, "product")


def _unpacked(block: Any, column: str) -> Any:
    (cell,) = block[column]
    return pickle.loads(cell.as_buffer())


@ray.remote(num_cpus=0)
def _fetch_report(block: Any) -> _Report:
    return _unpacked(block, "report")


def _check(report: _Report, dataset: Dataset) -> None:
    if report.error is not None:
        raise type(report.error)(f"On the Ray node {report.node}: {report.error}")
    for index in report.unopened:
        if not isinstance(dataset.item(index), ImageError):
            raise DataError(
                f"The Ray node {report.node} cannot open {dataset.locate(index)}, which this "
                f"machine can. {SHARE_THE_DATA}"
            )


class _Worker:
    def __init__(self, job: bytes, cluster: Cluster, place: dict[str, str]) -> None:
        os.environ.update(place)
        self._job: Job = pickle.loads(ray.get(pickle.loads(job)))
        self._cluster = cluster
        self._engine: Engine | None = None
        self._reader = ShardReader()

    def __call__(self, batch: Any) -> dict[str, list[bytes]]:
        shard: Shard = _unpacked(batch, "shard")
        report, product = _Report(ray.util.get_node_ip_address()), None

        def items() -> Iterator[Item]:
            for index, item in enumerate(self._reader.items(shard), shard.start):
                if isinstance(item, ImageError):
                    report.unopened.append(index)
                yield item

        try:
            if self._engine is None:
                self._engine = self._job.start(self._cluster.device, self._cluster.cpus_each)
            report.engine = f"{self._engine.device} with {self._engine.name}"
            report.note, product = self._job.run(shard, items())
        except LaplaceServeError as error:  # Raised here, it would arrive inside a traceback.
            report.error = error
        return {"report": [pickle.dumps(report)], "product": [pickle.dumps(product)]}
