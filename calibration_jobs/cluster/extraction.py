"""Run the backbone over a data set on a cluster, and leave the activations there."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from ...models.base.arrays import Activations, Floats
from ...models.base.backbone import Backbone
from ...models.bundle.load_check import ReferenceInputs, run_load_check
from ...models.engines import Engine, open_engine
from ...models.engines.pipeline import run_in_order
from ...models.images.preprocessing import Preprocessing
from ..base.progress import log, progress
from ..data.dataset import Dataset, Item
from ..fit.features import Extracted, Measured, report_skipped, sort_out
from .kept_rows import Block, ClusterRows
from .nodes import Cluster
from .shards import Shard, cut
from .workers import run_job, worker_batching

# Why an image has no row, and the pixel statistics of those that have one.
_Note = tuple[dict[int, str], list[Floats]]


@dataclass(frozen=True)
class ClusterExtractor:
    cluster: Cluster
    backbone: Backbone
    engine_name: str
    preprocessing: Preprocessing
    cache: Path  # only for the list of skipped files

    @cached_property
    def engine(self) -> Engine:
        """The driver's. It runs only the reference inputs, which every worker must reproduce."""
        return open_engine(self.backbone, engine="onnxruntime", device="cpu", threads=1)

    def extract(self, dataset: Dataset) -> Extracted:
        reference_inputs = ReferenceInputs.record(
            self.engine, self.preprocessing.shape, self.preprocessing.normalise
        )
        job = _Extraction(self.backbone, self.engine_name, self.preprocessing, reference_inputs)
        log.info("%s: running the network on %d images", dataset.path, len(dataset))
        run = partial(run_job, self.cluster, job, dataset)
        shards = list(cut(dataset, self.cluster.workers))
        blocks, skipped, pixels = [], {}, []
        with progress(str(dataset.path), len(dataset)) as advance:
            for shard, ((causes, measured), reference) in zip(shards, run(shards), strict=True):
                blocks.append(Block(shard, causes, reference))
                skipped |= causes
                pixels += measured
                advance(len(shard.names))
        self.cache.mkdir(parents=True, exist_ok=True)
        key = hashlib.sha256(ascii(str(dataset.path)).encode()).hexdigest()[:24]
        report_skipped(dataset, skipped, self.cache / f"{key}-skipped.txt")
        indices = np.delete(np.arange(len(dataset)), list(skipped))
        rows = ClusterRows.in_blocks(blocks, run, self.cluster.cpus)
        return Extracted(rows, indices, skipped, lambda: pixels)


@dataclass
class _Extraction:
    backbone: Backbone
    engine_name: str
    preprocessing: Preprocessing
    reference_inputs: ReferenceInputs | None

    def start(self, device: str, threads: int) -> Engine:
        self._engine = open_engine(
            self.backbone, engine=self.engine_name, device=device, threads=threads
        )
        run_load_check(
            self._engine,
            self.reference_inputs,
            self.preprocessing.shape,
            self.preprocessing.normalise,
        )
        return self._engine

    def run(self, shard: Shard, items: Iterator[Item]) -> tuple[_Note, Activations | None]:
        pieces: list[Measured] = []
        skipped: dict[int, str] = {}
        images, batching = enumerate(items, shard.start), worker_batching(self._engine)
        measure = partial(Measured.of, self._engine, self.preprocessing)
        for batch in run_in_order(images, self.preprocessing, measure, batching):
            sort_out(batch, pieces, skipped)
        if not pieces:
            return (skipped, []), None
        measured = Measured.joined(pieces)
        return (skipped, [measured.pixels]), measured.activations
