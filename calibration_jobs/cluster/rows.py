"""Activations that stay in the cluster's object store, and are summed there."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self, TypeVar

import numpy as np
import ray
from ray.exceptions import RayError

from ...models.base.arrays import Activations, Bools
from ...models.base.errors import DataError
from ..base.progress import log, progress
from ..base.rows import Rows, Sums
from .shards import Shard
from .workers import ATTEMPTS, unpickle_block

# Each part sends the driver a few d × d matrices.
_MOST_PARTS = 64

Result = TypeVar("Result")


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

    def _retry(self, work: Callable[[], Result]) -> Result:
        for _ in range(ATTEMPTS - 1):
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
    return (unpickle_block(ray.get(reference)) for reference in references)


def _fetch(block: Block, mask: Bools) -> Activations:
    """Only the kept rows travel: a held-out set shares its blocks with the fit set."""
    if mask.all():
        return unpickle_block(ray.get(block.reference))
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
    return Activations(*(part[mask] for part in unpickle_block(block)))


@ray.remote
def _accumulate(part: Sequence[tuple[Any, Bools]], empty: Callable[[], Sums]) -> Sums:
    references, masks = zip(*part, strict=True)
    return Rows(partial(_read, references), np.concatenate(masks)).accumulate("", empty)
