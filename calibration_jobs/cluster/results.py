"""Score a data set on a cluster."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ...models.bundle.bundle import Bundle
from ...models.engines import Engine, open_engine
from ...models.predictor import Predictor
from ...models.results import Failure, Prediction
from ..data.dataset import Dataset, Item
from .nodes import Cluster
from .shards import Shard, cut
from .workers import run_job, worker_batching


@dataclass
class Scoring:
    """It carries the bundle, so that workers need no copy of the folder."""

    bundle: Bundle
    engine: str
    precision: str
    top_k: int
    false_flag_rate: float | None

    def start(self, device: str, threads: int) -> Engine:
        engine = open_engine(
            self.bundle.backbone,
            engine=self.engine,
            device=device,
            threads=threads,
            precision=self.precision,
        )
        self._predictor = Predictor(self.bundle, engine, Path())
        self._predictor.warm_up()
        return engine

    def run(self, shard: Shard, items: Iterator[Item]) -> tuple[list[Prediction | Failure], None]:
        results = self._predictor.stream(
            zip(shard.names, items, strict=True),
            top_k=self.top_k,
            false_flag_rate=self.false_flag_rate,
            batching=worker_batching(self._predictor.engine),
        )
        return list(results), None


def stream(cluster: Cluster, job: Scoring, dataset: Dataset) -> Iterator[Prediction | Failure]:
    """In input order, with one shard's results in the driver at a time."""
    for results, _ in run_job(cluster, job, dataset, list(cut(dataset, cluster.workers))):
        yield from results
