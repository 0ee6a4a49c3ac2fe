"""Score a data set on a Ray cluster."""

from collections.abc import Generator, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from ...models.bundle.bundle import Bundle
from ...models.engines import Engine, open_engine
from ...models.engines.pipeline import Batching
from ...models.predictor import Predictor
from ...models.results import Failure, Prediction
from ..cluster.nodes import Cluster
from ..cluster.shards import Shard, make_shards
from ..cluster.workers import ProcessShard, WorkerSetup, map_shards
from ..data.dataset import Dataset, Item


def score_on_cluster(
    cluster: Cluster,
    bundle: Bundle,
    dataset: Dataset,
    engine: str,
    precision: str,
    options: dict[str, Any],
) -> Generator[Prediction | Failure, None, None]:
    """In input order, with one shard's results in the driver at a time."""
    # The bundle travels with the functions, so that workers need no copy of its folder.
    setup = WorkerSetup(
        partial(open_engine, bundle.backbone, engine=engine, precision=precision),
        partial(_prepare_worker, bundle, options),
    )
    for results, _ in map_shards(
        cluster, setup, dataset, list(make_shards(dataset, cluster.workers))
    ):
        yield from results


def _prepare_worker(
    bundle: Bundle, options: dict[str, Any], engine: Engine, batching: Batching
) -> ProcessShard:
    predictor = Predictor(bundle, engine, Path())
    predictor.warm_up()

    def process(shard: Shard, items: Iterator[Item]) -> tuple[list[Prediction | Failure], None]:
        images = zip(shard.names, items, strict=True)
        return list(predictor.stream(images, batching=batching, **options)), None

    return process
