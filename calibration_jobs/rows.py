"""Activations of many images, read in batches so that memory does not grow with their number."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from ..models.arrays import Activations, Bools

_BATCH_ROWS = 2048


@dataclass(frozen=True)
class Rows:
    read: Callable[[], Iterable[Activations]]  # every stored row, in order, in pieces of any size
    kept: Bools  # for each stored row

    @classmethod
    def of(cls, activations: Activations) -> Self:
        count = len(activations.features)

        def read() -> Iterator[Activations]:
            for start in range(0, count, _BATCH_ROWS):
                yield Activations(*(part[start : start + _BATCH_ROWS] for part in activations))

        return cls(read, np.ones(count, bool))

    def __len__(self) -> int:
        return int(self.kept.sum())

    def select(self, mask: Bools) -> "Rows":
        kept = self.kept.copy()
        kept[self.kept] = mask
        return Rows(self.read, kept)

    def batches(self) -> Iterator[Activations]:
        start = 0
        held: list[Activations] = []
        for piece in self.read():
            mask = self.kept[start : start + len(piece.features)]
            start += len(mask)
            if mask.any():
                held.append(Activations(piece.features[mask], piece.stages[mask]))
            if sum(len(part.features) for part in held) >= _BATCH_ROWS:
                yield joined(held)
                held = []
        if held:
            yield joined(held)

    def load(self) -> Activations:
        return joined(list(self.batches()))


def joined(pieces: Sequence[Activations]) -> Activations:
    return Activations(*map(np.concatenate, zip(*pieces, strict=True)))


def sample_mask(count: int, most: int) -> Bools:
    """At most `most` of `count` rows, the same ones every time."""
    return np.random.default_rng(0).permutation(count) < most
