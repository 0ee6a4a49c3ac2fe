"""Score a data set on a cluster."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import ray

from ...models.bundle import Bundle
from ...models.engines import Engine, open_engine
from ...models.predictor import Predictor
from ...models.results import Failure, Prediction
from ..data.dataset import Dataset, Item
from .nodes import Cluster
from .shards import Shard
from .workers import product_of, run_job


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

    def run(self, shard: Shard, items: Iterator[Item]) -> tuple[None, list[Prediction | Failure]]:
        results = self._predictor.stream(
            zip(shard.names, items, strict=True),
            top_k=self.top_k,
            false_flag_rate=self.false_flag_rate,
        )
        return None, list(results)


def stream(cluster: Cluster, job: Scoring, dataset: Dataset) -> Iterator[Prediction | Failure]:
    """In input order, with one shard's results in the driver at a time."""
    for _, block in run_job(cluster, job, dataset):
        yield from product_of(ray.get(block))
