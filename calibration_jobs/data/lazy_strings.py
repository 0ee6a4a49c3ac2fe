"""Sequences of strings that hold a million file names in little memory."""

from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, eq=False)
class LazyStrings(Sequence[str]):
    """Each text is made when it is asked for."""

    length: int
    text_at: Callable[[int], str]

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[str]:
        return map(self.text_at, range(self.length))

    def __getitem__(self, index: Any) -> Any:
        at = range(self.length)[index]
        return list(map(self.text_at, at)) if isinstance(at, range) else self.text_at(at)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, LazyStrings | list) and list(self) == list(other)


class PackedStrings:
    """LazyStrings that lie end to end in one block of bytes."""

    def __init__(self) -> None:
        self._bytes, self._ends = bytearray(), array("Q", [0])

    def append(self, text: str) -> None:
        self._bytes += text.encode("utf-8", "surrogatepass")
        self._ends.append(len(self._bytes))

    def texts(self) -> LazyStrings:
        return LazyStrings(len(self._ends) - 1, self._text_at)

    def _text_at(self, at: int) -> str:
        return self._bytes[self._ends[at] : self._ends[at + 1]].decode("utf-8", "surrogatepass")
