"""Run a function over the shards of a data set with Ray Data."""

import os
import pickle
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, cast

import ray
import ray.data
from ray.exceptions import RayError

from ...models.base.errors import DataError, ImageError, LaplaceServeError
from ...models.engines import Engine
from ...models.engines.pipeline import Batching
from ...models.io.stores import PLACE_VARIABLES
from ..base.progress import log
from ..data.dataset import Dataset, Item
from .nodes import Cluster
from .shards import SHARE_THE_DATA, Shard, ShardReader

# Machines come and go, but an image that kills every worker must end the job.
ATTEMPTS = 4
_COLUMN = "pickled"

# For a shard and its images: a note for the driver, and a product that stays in the cluster.
ProcessShard = Callable[[Shard, Iterator[Item]], tuple[Any, Any]]


class WorkerSetup(NamedTuple):
    """Two functions that are pickled on the driver, and called once in each worker."""

    open_engine: Callable[..., Engine]  # takes `device` and `threads`
    prepare: Callable[[Engine, Batching], ProcessShard]


@dataclass
class _Report:
    node: str
    engine: str = ""
    note: Any = None
    unopened: list[int] = field(default_factory=list)
    error: LaplaceServeError | None = None


def map_shards(
    cluster: Cluster, setup: WorkerSetup, dataset: Dataset, shards: Sequence[Shard]
) -> Iterator[tuple[Any, Any]]:
    """Each shard's note, and a reference to its product: once each, and in order.

    After a failure, new workers go on from the first shard not yet given. Ray's own retries are
    off: they wait for ever for a lost node's worker once the other nodes are full.
    """
    shared = ray.put(pickle.dumps(setup))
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
    cluster: Cluster, setup: ray.ObjectRef, shards: Sequence[Shard]
) -> Iterator[tuple[_Report, Any]]:
    inputs = ray.data.from_items(
        [{_COLUMN: pickle.dumps(shard)} for shard in shards], override_num_blocks=len(shards)
    )
    context = inputs.context
    context.execution_options.preserve_order = True
    context.enable_progress_bars = context.print_on_execution_start = False
    # Each row is then a block, so that a report can be fetched without its product.
    context.target_max_block_size = 1
    store_variables = {name: os.environ[name] for name in PLACE_VARIABLES if name in os.environ}
    outputs = inputs.map_batches(
        _Worker,
        # In a list, `setup` stays a reference.
        fn_constructor_args=([setup], cluster, store_variables),
        batch_size=1,
        batch_format="pyarrow",
        compute=ray.data.ActorPoolStrategy(
            min_size=1, initial_size=min(cluster.workers, len(shards)), max_size=len(shards)
        ),
        num_cpus=cluster.cpus_each,
        num_gpus=cluster.gpus_each,
        max_restarts=0,
    )
    # The one streaming call of Ray Data that gives references, and leaves the blocks on the nodes.
    bundles = cast(Iterator[Any], outputs.iter_internal_ref_bundles())
    blocks = (block for bundle in bundles for block in bundle.block_refs)
    for report, product in zip(blocks, blocks, strict=True):
        yield unpickle_block(ray.get(report)), product


def unpickle_block(block: Any) -> Any:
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
    def __init__(
        self, setup: list[ray.ObjectRef], cluster: Cluster, store_variables: dict[str, str]
    ) -> None:
        os.environ.update(store_variables)
        self._setup: WorkerSetup = pickle.loads(ray.get(setup[0]))
        self._cluster = cluster
        self._reader = ShardReader()

    @cached_property
    def _started(self) -> tuple[str, ProcessShard]:
        """At the first shard, so that a failure can travel in its report."""
        device, threads = self._cluster.device, self._cluster.cpus_each
        engine = self._setup.open_engine(device=device, threads=threads)
        batching = Batching.for_one_thread(engine)
        if engine.device == "cpu":  # The node's other cores belong to other workers.
            batching = batching._replace(calls=1)
        return f"{engine.device} with {engine.name}", self._setup.prepare(engine, batching)

    def __call__(self, batch: Any) -> Iterator[dict[str, list[bytes]]]:
        shard: Shard = unpickle_block(batch)
        report, product = _Report(ray.util.get_node_ip_address()), None

        def items() -> Iterator[Item]:
            for index, item in enumerate(self._reader.items(shard), shard.start):
                if isinstance(item, ImageError):
                    report.unopened.append(index)
                yield item

        try:
            report.engine, process = self._started
            report.note, product = process(shard, items())
        except LaplaceServeError as error:  # Raised here, it would arrive inside a traceback.
            report.error = error
        for part in (report, product):
            yield {_COLUMN: [pickle.dumps(part)]}
