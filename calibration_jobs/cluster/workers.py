"""Run a function over the shards of a data set with Ray Data, and sum what stays in the cluster.

A shard is a range of images, which a worker reads for itself.
"""

import os
import pickle
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar, cast

import numpy as np
import ray
import ray.data
from ray.exceptions import RayError

from ...models.base.backbone import Activations, Bools, select
from ...models.base.errors import DataError, ImageError, LaplaceServeError
from ...models.engines import Engine
from ...models.engines.pipeline import Batching
from ...models.io.stores import PLACE_VARIABLES
from ..base.progress import log, progress
from ..base.rows import Rows, Sums
from ..data.dataset import Dataset, Item
from ..data.files import FileDataset
from ..data.npz import NpzDataset
from .connection import Cluster

# A multiple of the usual batch sizes, so that batches are those of a single process.
_STEP = 128
_MOST_STEPS = 8
# So that workers end at about the same time, and one that dies loses little.
_SHARDS_A_WORKER = 8
_SHARE_THE_DATA = (
    "Every node needs the data at the same path: use a shared disk, or an s3:// or gs:// path."
)
# Machines come and go, but an image that kills every worker must end the job.
_ATTEMPTS = 4
_COLUMN = "pickled"
# Each part sends the driver a few d × d matrices.
_MOST_PARTS = 64
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Shard:
    start: int
    names: list[str]
    # This shard's files alone, or the path and fingerprint of the .npz file of all shards.
    source: FileDataset | tuple[Path, str]

    def items(self) -> Iterator[Item]:
        if isinstance(self.source, FileDataset):
            return self.source.items()
        return map(_npz_reader(*self.source), range(self.start, self.start + len(self.names)))


def make_shards(dataset: Dataset, workers: int) -> Iterator[Shard]:
    size = _STEP * min(max(len(dataset) // (_STEP * _SHARDS_A_WORKER * workers), 1), _MOST_STEPS)
    for start in range(0, len(dataset), size):
        names = list(dataset.names[start : start + size])
        if isinstance(dataset, FileDataset):
            source = type(dataset)(dataset.path, names, dataset.files[start : start + size])
        else:
            source = Path(dataset.path).resolve(), dataset.fingerprint
        yield Shard(start, names, source)


@cache  # A worker keeps its place, since to seek is to read all that comes before.
def _npz_reader(path: Path, fingerprint: str) -> Callable[[int], Item]:
    if not path.exists() or (dataset := NpzDataset(path)).fingerprint != fingerprint:
        raise DataError(f"{path} is missing or is another file. {_SHARE_THE_DATA}")
    return dataset.reader()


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
            if failures == _ATTEMPTS:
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
        yield _unpickle_block(ray.get(report)), product


def _unpickle_block(block: Any) -> Any:
    (cell,) = block[_COLUMN]
    return pickle.loads(cell.as_buffer())


def _check(report: _Report, dataset: Dataset) -> None:
    if report.error is not None:
        raise type(report.error)(f"On the Ray node {report.node}: {report.error}")
    for index in report.unopened:
        if not isinstance(dataset.item(index), ImageError):
            raise DataError(
                f"The Ray node {report.node} cannot open {dataset.locate(index)}, which this "
                f"machine can. {_SHARE_THE_DATA}"
            )


class _Worker:
    def __init__(
        self, setup: list[ray.ObjectRef], cluster: Cluster, store_variables: dict[str, str]
    ) -> None:
        os.environ.update(store_variables)
        self._setup: WorkerSetup = pickle.loads(ray.get(setup[0]))
        self._cluster = cluster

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
        shard: Shard = _unpickle_block(batch)
        report, product = _Report(ray.util.get_node_ip_address()), None

        def items() -> Iterator[Item]:
            for index, item in enumerate(shard.items(), shard.start):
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


@dataclass
class Block:
    """The activations of one shard."""

    shard: Shard
    skipped: dict[int, str]  # why an image has no row, by its position in the data set
    reference: ray.ObjectRef  # replaced if the activations are lost with their node

    def __len__(self) -> int:
        return len(self.shard.names) - len(self.skipped)


Rerun = Callable[[Sequence[Shard]], Iterator[Block]]


@dataclass(frozen=True)
class ClusterRows(Rows):
    blocks: Sequence[Block]
    rerun: Rerun
    cpus: int

    @classmethod
    def in_blocks(cls, blocks: Sequence[Block], rerun: Rerun, cpus: int) -> Self:
        blocks = [block for block in blocks if len(block)]
        kept = np.ones(sum(map(len, blocks)), bool)
        return cls(lambda: _read([block.reference for block in blocks]), kept, blocks, rerun, cpus)

    def pieces(self) -> Iterator[Activations]:
        for block, mask in self._masked():
            yield self._retry(partial(_fetch, block, mask))

    def accumulate(self, description: str, empty: Callable[[], Sums]) -> Sums:
        return self._retry(partial(self._accumulate_once, description, empty))

    def _accumulate_once(self, description: str, empty: Callable[[], Sums]) -> Sums:
        masked = [(block.reference, mask) for block, mask in self._masked()]
        step = -(-len(masked) // min(self.cpus, _MOST_PARTS))
        parts = [masked[start : start + step] for start in range(0, len(masked), step)]
        # One result a task, however often Ray had to run it, so no row is counted twice.
        results = [_accumulate.remote(part, empty) for part in parts]
        total = empty()
        try:
            with progress(description, len(self)) as advance:
                for part in parts:
                    total.merge(ray.get(results.pop(0)))
                    advance(sum(int(mask.sum()) for _, mask in part))
        except RayError:
            for result in results:  # Ray prints a traceback for each failure that nobody reads.
                _fails(result)
            raise
        return total

    def _masked(self) -> list[tuple[Block, Bools]]:
        masks = np.split(self.kept, np.cumsum([len(block) for block in self.blocks])[:-1])
        return [(block, mask) for block, mask in zip(self.blocks, masks, strict=True) if mask.any()]

    def _retry(self, work: Callable[[], _Result]) -> _Result:
        for _ in range(_ATTEMPTS - 1):
            try:
                return work()
            except RayError:
                self._recompute_lost()
        return work()

    def _recompute_lost(self) -> None:
        checks = [_check_exists.remote(block.reference) for block in self.blocks]
        lost = [block for block, check in zip(self.blocks, checks, strict=True) if _fails(check)]
        count = sum(map(len, lost))
        if count:
            log.warning("The features of %d images were lost with a Ray node", count)
        with progress("Running the network on those again", count) as advance:
            for block, new in zip(lost, self.rerun([each.shard for each in lost]), strict=True):
                if new.skipped.keys() != block.skipped.keys():
                    raise DataError("Images were changed during the fit. Run it again.")
                block.reference = new.reference
                advance(len(block))


def _read(references: Sequence[ray.ObjectRef]) -> Iterator[Activations]:
    return (_unpickle_block(ray.get(reference)) for reference in references)


def _fetch(block: Block, mask: Bools) -> Activations:
    """Only the kept rows travel: a held-out set shares its blocks with the fit set."""
    if mask.all():
        return _unpickle_block(ray.get(block.reference))
    return ray.get(_select.remote(block.reference, mask))


def _fails(task: ray.ObjectRef) -> bool:
    try:
        ray.get(task)
    except RayError:
        return True
    return False


@ray.remote
def _check_exists(block: Any) -> None:
    """Ray fails this task if the block is gone."""


@ray.remote
def _select(block: Any, mask: Bools) -> Activations:
    return select(_unpickle_block(block), mask)


@ray.remote
def _accumulate(part: Sequence[tuple[Any, Bools]], empty: Callable[[], Sums]) -> Sums:
    references, masks = zip(*part, strict=True)
    return Rows(partial(_read, references), np.concatenate(masks)).accumulate("", empty)
