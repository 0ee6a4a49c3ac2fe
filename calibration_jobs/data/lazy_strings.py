"""Sequences of strings that hold a million file names in little memory."""

from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any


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
