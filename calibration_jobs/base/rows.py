"""Activations of many images, read in batches so that memory does not grow with their number."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol, Self, TypeVar

import numpy as np

from ...models.base.backbone import Activations, Bools, Columns, Floats, Ints, concatenate, select
from ...models.head.head import Head, Scores
from ...models.head.update import Model
from .progress import progress

_BATCH_ROWS = 2048


class Accumulator(Protocol):
    """What a pass over rows adds up. A cluster sums ranges of rows apart, and merges the sums."""

    def add(self, batch: Activations) -> None: ...

    def merge(self, other: Self) -> None:
        """Take in the sums of the rows that come next."""


Sums = TypeVar("Sums", bound=Accumulator)


@dataclass(frozen=True)
class Rows:
    read: Callable[[], Iterable[Activations]]  # every stored row, in order, in pieces of any size
    kept: Bools  # for each stored row

    @classmethod
    def of(cls, activations: Activations) -> Self:
        count = len(activations.features)

        def read() -> Iterator[Activations]:
            for start in range(0, count, _BATCH_ROWS):
                yield select(activations, slice(start, start + _BATCH_ROWS))

        return cls(read, np.ones(count, bool))

    def __len__(self) -> int:
        return int(self.kept.sum())

    def select(self, mask: Bools) -> Self:
        kept = self.kept.copy()
        kept[self.kept] = mask
        return replace(self, kept=kept)

    def pieces(self) -> Iterator[Activations]:
        """The kept rows, in order, in pieces of any size."""
        start = 0
        for piece in self.read():
            mask = self.kept[start : start + len(piece.features)]
            start += len(mask)
            if mask.any():
                yield select(piece, mask)

    def batches(self) -> Iterator[Activations]:
        held: list[Activations] = []
        for piece in self.pieces():
            held.append(piece)
            if sum(len(part.features) for part in held) >= _BATCH_ROWS:
                yield concatenate(held)
                held = []
        if held:
            yield concatenate(held)

    def accumulate(self, description: str, empty: Callable[[], Sums]) -> Sums:
        total = empty()
        with progress(description, len(self)) as advance:
            for batch in self.batches():
                total.add(batch)
                advance(len(batch.features))
        return total

    def load(self) -> Activations:
        return concatenate(list(self.batches()))


class Folds(NamedTuple):
    """For rows that have taught a model: for each, another model that it has not."""

    numbers: Ints
    models: Sequence[Model]

    def select(self, rows: Bools | Ints) -> "Folds":
        return Folds(self.numbers[rows], self.models)


class LabelledRows(NamedTuple):
    """The activations of labelled images."""

    rows: Rows
    labels: Ints
    pixels: Floats | None = None  # the pixel statistics
    folds: Folds | None = None

    def select(self, mask: Bools) -> "LabelledRows":
        pixels = None if self.pixels is None else self.pixels[mask]
        return LabelledRows(
            self.rows.select(mask),
            self.labels[mask],
            pixels,
            self.folds and self.folds.select(mask),
        )

    def measure(
        self, model: Model, function: Callable[[Model, Activations, Ints, Floats | None], Columns]
    ) -> Columns:
        """`function` of a model, activations, labels and pixel statistics, for all rows in order.

        With folds, each row's own model stands in for `model`.
        """
        numbers, models = self.folds or (np.zeros(len(self.labels), int), [model])
        pieces, order, stop = [], [], 0
        for batch in self.rows.batches():
            span = np.arange(stop, stop := stop + len(batch.features))
            for number in np.unique(numbers[span]).tolist():
                own = numbers[span] == number
                pixels = None if self.pixels is None else self.pixels[span[own]]
                activations = select(batch, own)
                pieces.append(function(models[number], activations, self.labels[span[own]], pixels))
                order.append(span[own])
        return select(concatenate(pieces), np.argsort(np.concatenate(order)))

    def score(self, head: Head, summarise: Callable[[Scores, Ints], Columns]) -> Columns:
        """What `summarise` keeps of the head's scores and the labels."""
        return self.measure(
            head.model,
            lambda model, batch, labels, pixels: summarise(
                head.with_model(model).score(batch, pixels), labels
            ),
        )


def sample_mask(count: int, most: int) -> Bools:
    """At most `most` of `count` rows, the same ones every time."""
    return np.random.default_rng(0).permutation(count) < most


def squared_distances(first: Floats, second: Floats) -> Floats:
    norms = np.square(first).sum(axis=1)[:, None] + np.square(second).sum(axis=1)
    return np.maximum(norms - 2 * first @ second.T, 0)
