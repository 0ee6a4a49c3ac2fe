"""What every form of DATA has in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from ...models.base.errors import ImageError

Item = bytes | np.ndarray | ImageError


class Dataset(ABC):
    """Images in a fixed order, read one at a time and left undecoded."""

    path: Path | str  # text for a URL
    names: Sequence[str]
    labels: Sequence[str | None] | None = None
    groups: Sequence[str] | None = None
    # Files that were passed over because they are not images.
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
    def items(self, start: int = 0) -> Iterator[Item]:
        """Each image from `start` on, with an error in place of one that cannot be read."""

    @abstractmethod
    def item(self, index: int) -> Item:
        """One image. For many, `items` is faster."""

    def items_at(self, indices: Sequence[int]) -> Iterator[Item]:
        """The images at `indices`, which never fall."""
        return map(self.item, indices)

    def locate(self, index: int) -> str:
        """Where the user finds an item, for messages."""
        return f"{self.path}, {self.names[index]}"
