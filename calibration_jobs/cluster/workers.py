"""Run a job over the shards of a data set with Ray Data."""

import os
import pickle
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, cast

import ray
import ray.data
from ray.exceptions import RayError

from ...models.base.errors import DataError, ImageError, LaplaceServeError
from ...models.engines import Engine
from ...models.engines.pipeline import Batching
from ..base.progress import log
from ..data.dataset import Dataset, Item
from ..data.object_store import PLACE_VARIABLES
from .nodes import Cluster
from .shards import SHARE_THE_DATA, Shard, ShardReader

# Machines come and go, but an image that kills every worker must end the job.
ATTEMPTS = 4
_COLUMN = "pickled"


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


def run_job(
    cluster: Cluster, job: Job, dataset: Dataset, shards: Sequence[Shard]
) -> Iterator[tuple[Any, Any]]:
    """Each shard's note, and a reference to its product: once each, and in order.

    After a failure, new workers go on from the first shard not yet given. Ray's own retries are
    off: they wait for ever for a lost node's worker once the other nodes are full.
    """
    shared = ray.put(pickle.dumps(job))
    done, failures, engines = 0, 0, set()
    while done < len(shards):
        try:
            for report, product in _attempt(cluster, shared, shards[done:]):
                _check(report, dataset)
                if report.engine not in engines:
                    engines.add(report.engine)
                    log.info("Workers are running on %s", report.engine)
                done, failures = done + 1, 0
                yield report.note, product
        except RayError:
            failures += 1
            if failures == ATTEMPTS:
                raise
            log.warning("A Ray worker failed. Going on from %s", dataset.locate(shards[done].start))


def _attempt(
    cluster: Cluster, job: ray.ObjectRef, shards: Sequence[Shard]
) -> Iterator[tuple[_Report, Any]]:
    inputs = ray.data.from_items(
        [{_COLUMN: pickle.dumps(shard)} for shard in shards], override_num_blocks=len(shards)
    )
    context = inputs.context
    context.execution_options.preserve_order = True
    context.enable_progress_bars = context.print_on_execution_start = False
    # Each row is then a block, so that a report can be fetched without its product.
    context.target_max_block_size = 1
    place = {name: os.environ[name] for name in PLACE_VARIABLES if name in os.environ}
    outputs = inputs.map_batches(
        _Worker,
        fn_constructor_args=([job], cluster, place),  # In a list, it stays a reference.
        batch_size=1,
        batch_format="pyarrow",
        compute=ray.data.ActorPoolStrategy(
            min_size=1, initial_size=min(cluster.workers, len(shards)), max_size=len(shards)
        ),
        num_cpus=cluster.cpus_each,
        num_gpus=cluster.gpus_each,
        max_restarts=0,
    )
    bundles = cast(Iterator[Any], outputs.iter_internal_ref_bundles())
    blocks = (block for bundle in bundles for block in bundle.block_refs)
    for report, product in zip(blocks, blocks, strict=True):
        yield unpacked(ray.get(report)), product


def worker_batching(engine: Engine) -> Batching:
    """A CPU worker has one core, and the node's other cores belong to other workers."""
    batching = Batching.for_one_thread(engine)
    return batching._replace(calls=1) if engine.device == "cpu" else batching


def unpacked(block: Any) -> Any:
    (cell,) = block[_COLUMN]
    return pickle.loads(cell.as_buffer())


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
    def __init__(self, job: list[ray.ObjectRef], cluster: Cluster, place: dict[str, str]) -> None:
        os.environ.update(place)
        self._job: Job = pickle.loads(ray.get(job[0]))
        self._cluster = cluster
        self._engine: Engine | None = None
        self._reader = ShardReader()

    def __call__(self, batch: Any) -> Iterator[dict[str, list[bytes]]]:
        shard: Shard = unpacked(batch)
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
        for part in (report, product):
            yield {_COLUMN: [pickle.dumps(part)]}
