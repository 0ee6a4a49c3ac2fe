"""Run the backbone over a data set on a Ray cluster, and leave the activations there."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from ...models.base.backbone import Activations, Floats, concatenate
from ...models.bundle.load_check import ReferenceInputs, check_engine
from ...models.engines import Engine, open_engine
from ...models.engines.pipeline import Batching, run_in_order
from ...models.images.preprocessing import Preprocessing
from ..base.progress import log, progress
from ..cluster.connection import Cluster
from ..cluster.workers import (
    Block,
    ClusterRows,
    ProcessShard,
    Shard,
    WorkerSetup,
    make_shards,
    map_shards,
)
from ..data.dataset import Dataset, Item
from ..sources.network import Network
from .features import DatasetFeatures, ImageFeatures, collect_batch, report_skipped

# Why an image has no row, and the pixel statistics of those that have one.
_Note = tuple[dict[int, str], list[Floats]]


@dataclass(frozen=True)
class ClusterExtractor:
    cluster: Cluster
    network: Network
    engine_name: str
    reference_inputs: ReferenceInputs | None  # the driver's answers, for workers to reproduce
    cache: Path  # only for the list of skipped files

    def extract(self, dataset: Dataset) -> DatasetFeatures:
        setup = WorkerSetup(
            partial(open_engine, self.network.backbone, engine=self.engine_name),
            partial(_prepare_worker, self.network.preprocessing, self.reference_inputs),
        )

        def run(shards: Sequence[Shard]) -> Iterator[tuple[Block, list[Floats]]]:
            answers = map_shards(self.cluster, setup, dataset, shards)
            for shard, ((skipped, pixels), reference) in zip(shards, answers, strict=True):
                yield Block(shard, skipped, reference), pixels

        log.info("%s: running the network on %d images", dataset.path, len(dataset))
        blocks, skipped, pixels = [], {}, []
        with progress(str(dataset.path), len(dataset)) as advance:
            for block, measured in run(list(make_shards(dataset, self.cluster.workers))):
                blocks.append(block)
                skipped |= block.skipped
                pixels += measured
                advance(len(block.shard.names))
        self.cache.mkdir(parents=True, exist_ok=True)
        key = hashlib.sha256(ascii(str(dataset.path)).encode()).hexdigest()[:24]
        report_skipped(dataset, skipped, self.cache / f"{key}-skipped.txt")
        indices = np.delete(np.arange(len(dataset)), list(skipped))
        rows = ClusterRows.in_blocks(
            blocks, lambda lost: (block for block, _ in run(lost)), self.cluster.cpus
        )
        return DatasetFeatures(rows, indices, skipped, lambda: pixels)


def _prepare_worker(
    preprocessing: Preprocessing,
    reference_inputs: ReferenceInputs | None,
    engine: Engine,
    batching: Batching,
) -> ProcessShard:
    check_engine(engine, reference_inputs, preprocessing.shape, preprocessing.normalisation)
    measure = partial(ImageFeatures.of, engine, preprocessing)

    def process(shard: Shard, items: Iterator[Item]) -> tuple[_Note, Activations | None]:
        pieces: list[ImageFeatures] = []
        skipped: dict[int, str] = {}
        for batch in run_in_order(enumerate(items, shard.start), preprocessing, measure, batching):
            collect_batch(batch, pieces, skipped)
        if not pieces:
            return (skipped, []), None
        features = concatenate(pieces)
        return (skipped, [features.pixels]), features.activations

    return process
