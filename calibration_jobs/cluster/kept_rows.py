"""Activations that stay in the cluster's object store, and are summed there."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
import ray

from ...models.arrays import Activations, Bools
from ..progress import progress
from ..rows import Rows, SomeTally
from .workers import product_of

# Each part sends the driver a few d × d matrices.
_MOST_PARTS = 64

_Part = Sequence[tuple[ray.ObjectRef, Bools]]


@dataclass(frozen=True)
class ClusterRows(Rows):
    blocks: Sequence[tuple[ray.ObjectRef, int]]  # each with its number of rows
    cpus: int

    @classmethod
    def in_blocks(cls, blocks: Sequence[tuple[ray.ObjectRef, int]], cpus: int) -> Self:
        read = partial(_read, [block for block, _ in blocks])
        return cls(read, np.ones(sum(count for _, count in blocks), bool), blocks, cpus)

    def pieces(self) -> Iterator[Activations]:
        """Only the kept rows travel: a held-out set shares its blocks with the fit set."""
        for block, mask in self._masked():
            yield ray.get(_select.remote(block, mask))

    def tally(self, description: str, empty: Callable[[], SomeTally]) -> SomeTally:
        masked = self._masked()
        step = -(-len(masked) // min(self.cpus, _MOST_PARTS))
        parts = [masked[start : start + step] for start in range(0, len(masked), step)]
        # One result a task, however often Ray had to run it, so no row is counted twice.
        results = [_tally.remote(part, empty) for part in parts]
        total = empty()
        with progress(description, len(self)) as advance:
            for part in parts:
                total.merge(ray.get(results.pop(0)))
                advance(sum(int(mask.sum()) for _, mask in part))
        return total

    def _masked(self) -> _Part:
        blocks, counts = zip(*self.blocks, strict=True)
        masks = np.split(self.kept, np.cumsum(counts)[:-1])
        return [(block, mask) for block, mask in zip(blocks, masks, strict=True) if mask.any()]


def _read(blocks: Sequence[ray.ObjectRef]) -> Iterator[Activations]:
    return (product_of(ray.get(block)) for block in blocks)


@ray.remote(num_cpus=0)
def _select(block: object, mask: Bools) -> Activations:
    return Activations(*(part[mask] for part in product_of(block)))


@ray.remote(num_cpus=1)
def _tally(part: _Part, empty: Callable[[], SomeTally]) -> SomeTally:
    blocks, masks = zip(*part, strict=True)
    return Rows(partial(_read, blocks), np.concatenate(masks)).tally("", empty)
