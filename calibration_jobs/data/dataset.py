"""The interface of a data set, whatever its format."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path

from ...models.base.errors import ImageError
from ...models.images.batches import Source
from ...models.images.decoding import ImageInput

Item = ImageInput | ImageError


class Dataset(ABC):
    """Images in a fixed order, read one at a time and left undecoded."""

    path: Path | str  # text for a URL, or for data in memory
    names: Sequence[str]
    labels: Sequence[str | None] | None = None
    groups: Sequence[str] | None = None
    # Files that were skipped because they are not images.
    ignored: Sequence[str] = ()
    # Why the labels cannot be trusted. It stops only the work that needs them, so that any
    # tree of images can still be scored.
    label_fault: str | None = None
    # The line of each item, where a table lists them.
    lines: Sequence[int] | None = None

    def __len__(self) -> int:
        return len(self.names)

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """A hash that changes with the images and their order, but not with the labels."""

    @abstractmethod
    def item(self, index: int) -> Item:
        """One image, or an error if it cannot be read. For many, `items` is faster."""

    def items(self, start: int = 0) -> Iterator[Item]:
        return self.items_at(range(start, len(self)))

    def sources(self, start: int = 0) -> Iterator[Source]:
        """Like `items`, but a file of its own may be left for its decoder to read."""
        return self.items(start)

    def items_at(self, indices: Sequence[int]) -> Iterator[Item]:
        """The images at `indices`, which are in ascending order."""
        return map(self.item, indices)

    def locate(self, index: int) -> str:
        """Where the user finds an item, for messages."""
        return f"{self.path}, {self.names[index]}"
