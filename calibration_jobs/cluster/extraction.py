"""Run the backbone over a data set on a cluster, and leave the activations there."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from ...models.arrays import Activations
from ...models.backbone import Backbone
from ...models.engines import Engine, open_engine
from ...models.pipeline import run_in_order
from ...models.preprocessing import Preprocessing
from ...models.probes import Probes, prove
from ..data.dataset import Dataset, Item
from ..features import Extracted, report_skipped, sort_out
from ..progress import log, progress
from ..rows import joined
from .kept_rows import Block, ClusterRows
from .nodes import Cluster
from .shards import Shard, cut
from .workers import run_job, worker_pace


@dataclass(frozen=True)
class ClusterExtractor:
    cluster: Cluster
    backbone: Backbone
    engine_name: str
    preprocessing: Preprocessing
    cache: Path  # only for the list of skipped files

    @cached_property
    def engine(self) -> Engine:
        """The driver's. It runs the probes alone, which every worker must then reproduce."""
        return open_engine(self.backbone, engine="onnxruntime", device="cpu", threads=1)

    def extract(self, dataset: Dataset) -> Extracted:
        probes = Probes.record(self.engine, self.preprocessing.shape, self.preprocessing.normalise)
        job = _Extraction(self.backbone, self.engine_name, self.preprocessing, probes)
        log.info("%s: running the network on %d images", dataset.path, len(dataset))
        run = partial(run_job, self.cluster, job, dataset)
        shards = list(cut(dataset, self.cluster.workers))
        blocks, skipped = [], {}
        with progress(str(dataset.path), len(dataset)) as advance:
            for shard, (causes, reference) in zip(shards, run(shards), strict=True):
                blocks.append(Block(shard, causes, reference))
                skipped |= causes
                advance(len(shard.names))
        self.cache.mkdir(parents=True, exist_ok=True)
        key = hashlib.sha256(ascii(str(dataset.path)).encode()).hexdigest()[:24]
        report_skipped(dataset, skipped, self.cache / f"{key}-skipped.txt")
        indices = np.delete(np.arange(len(dataset)), list(skipped))
        return Extracted(ClusterRows.in_blocks(blocks, run, self.cluster.cpus), indices, skipped)


@dataclass
class _Extraction:
    backbone: Backbone
    engine_name: str
    preprocessing: Preprocessing
    probes: Probes | None

    def start(self, device: str, threads: int) -> Engine:
        self._engine = open_engine(
            self.backbone, engine=self.engine_name, device=device, threads=threads
        )
        prove(self._engine, self.probes, self.preprocessing.shape, self.preprocessing.normalise)
        return self._engine

    def run(self, shard: Shard, items: Iterator[Item]) -> tuple[dict[int, str], Activations | None]:
        """Notes why an image has no row."""
        pieces: list[Activations] = []
        skipped: dict[int, str] = {}
        images, pace = enumerate(items, shard.start), worker_pace(self._engine)
        for batch in run_in_order(images, self.preprocessing, self._engine.run, pace):
            sort_out(batch, pieces, skipped)
        return skipped, joined(pieces) if pieces else None
