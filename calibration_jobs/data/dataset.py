"""The interface of a data set, whatever its format, and what its readers share."""

from abc import ABC, abstractmethod
from array import array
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


class NumberedDataset(Dataset):
    class_names: tuple[str, ...] | None = None
    # The labels as positions in `class_names`, or among the model's classes without those.
    label_numbers: np.ndarray | None = None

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
        texts: dict[int, str | None] = {UNLABELLED: None}
        for number in np.unique(numbers[numbers != UNLABELLED]).tolist():
            if self.class_names is None:
                texts[number] = str(number)
            elif 0 <= number < len(self.class_names):
                texts[number] = self.class_names[number]
            else:
                raise DataError(
                    f"{self.locate(int(np.argmax(numbers == number)))}: label {number} is not a "
                    f"position among the {len(self.class_names)} 'classes'. Count labels from 0."
                )
        self.labels = [texts[number] for number in numbers.tolist()] if len(texts) > 1 else None
        if set(texts) == {UNLABELLED, 1} and UNLABELLED in numbers:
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

    def __eq__(self, other: object) -> bool:
        return isinstance(other, LazyStrings | list) and list(self) == list(other)


class PackedStrings:
    """An append-only list of strings, stored in one byte buffer."""

    def __init__(self) -> None:
        self._bytes, self._ends = bytearray(), array("Q", [0])

    def append(self, text: str) -> None:
        self._bytes += text.encode("utf-8", "surrogatepass")
        self._ends.append(len(self._bytes))

    def strings(self) -> LazyStrings:
        return LazyStrings(len(self._ends) - 1, self._string_at)

    def _string_at(self, at: int) -> str:
        return self._bytes[self._ends[at] : self._ends[at + 1]].decode("utf-8", "surrogatepass")
