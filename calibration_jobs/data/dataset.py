"""The interface of a data set, whatever its format, and what its readers share."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ...models.base.errors import DataError, ImageError
from ...models.images.batches import Source
from ...models.images.decoding import ImageInput

Item = ImageInput | ImageError
UNLABELLED = -1
MINUS_ONE_FAULT = (
    "has the labels -1 and 1, but -1 stands for an unlabelled image. Number two classes 0 and 1."
)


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
    # Where the labels are stored as numbers: those, and the name of each if the data has them.
    label_numbers: np.ndarray | None = None
    class_names: tuple[str, ...] | None = None
    # What `fingerprint` hashes, where one text tells these images from any others.
    _identity: str

    def __len__(self) -> int:
        return len(self.names)

    @property
    def fingerprint(self) -> str:
        """A hash that changes with the images and their order, but not with the labels."""
        return hashlib.sha256(self._identity.encode()).hexdigest()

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


class NumberedDataset(Dataset):
    """Its images are rows, and its labels an array."""

    def locate(self, index: int) -> str:
        return f"{self.path}, row {index}"

    def _take_labels(self, labels: np.ndarray) -> None:
        if labels.shape[:1] != (len(self),):
            raise DataError(
                f"{self.path} has {len(self)} images, but 'labels' has shape {labels.shape}. "
                "Save one label for each image."
            )
        labels = labels.reshape(len(self), -1)
        if labels.dtype.kind in "SU" and labels.shape[1] == 1:
            self.labels = [text or None for text in as_strings(labels[:, 0])]
            return
        self.label_numbers = numbers = _label_numbers(self.path, labels)
        names, found = self.class_names, set(numbers.tolist())
        texts = {each: str(each) for each in found} if names is None else dict(enumerate(names))
        if unknown := found - {UNLABELLED, *texts}:
            raise DataError(
                f"{self.locate(int(np.argmax(numbers == min(unknown))))}: label {min(unknown)} is "
                f"not a position among the {len(texts)} 'classes'. Count labels from 0."
            )
        texts.pop(UNLABELLED, None)
        self.labels = None if found == {UNLABELLED} else list(map(texts.get, numbers.tolist()))
        if found == {UNLABELLED, 1}:
            self.label_fault = f"{self.path} {MINUS_ONE_FAULT}"


def _label_numbers(path: Path | str, labels: np.ndarray) -> np.ndarray:
    """Class numbers from one column of them, or from one-hot rows."""
    if labels.dtype.kind not in "biuf" or labels.shape[1] == 0:
        valid, numbers = np.zeros(len(labels), bool), labels
    elif labels.shape[1] == 1:
        numbers = labels[:, 0].astype(np.float64)
        numbers[np.isnan(numbers)] = UNLABELLED
        valid = (numbers == numbers.round()) & (np.abs(numbers) < 2**53)
    else:
        valid = ((labels == 1).sum(axis=1) == 1) & (np.count_nonzero(labels, axis=1) == 1)
        numbers = labels.argmax(axis=1)
    if not valid.all():
        row = int(valid.argmin())
        raise DataError(
            f"{path}, row {row}: the label {np.array2string(labels[row], threshold=12)} does not "
            "name one class. Save a whole number, a name or a one-hot row for each image."
        )
    return numbers.astype(np.int64)


def as_strings(values: np.ndarray) -> list[str]:
    return [
        (value.decode("utf-8", "replace") if isinstance(value, bytes) else str(value)).strip()
        for value in values.tolist()
    ]


@dataclass(frozen=True, eq=False)
class LazyStrings(Sequence[str]):
    """A read-only sequence that computes each string on access."""

    length: int
    string_at: Callable[[int], str]

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[str]:
        return map(self.string_at, range(self.length))

    def __getitem__(self, index: Any) -> Any:
        at = range(self.length)[index]
        return list(map(self.string_at, at)) if isinstance(at, range) else self.string_at(at)
