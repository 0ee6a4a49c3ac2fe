"""A model's classes, in the order of its outputs."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ...models.base.errors import DataError
from .tables import whole_number

WORDNET_ID = re.compile(r"n\d{8}", re.IGNORECASE)


@dataclass(frozen=True)
class ClassList:
    """Names may repeat: ImageNet has a bird and a machine called "crane"."""

    names: tuple[str, ...]
    # What data sets call the classes, such as WordNet ids.
    ids: tuple[str, ...] | None = None
    aliases: tuple[tuple[str, ...], ...] | None = None
    # Whether its file put a number beside each name, and no id.
    is_numbered: bool = field(default=False, compare=False)


def are_indices(numbers: Sequence[str]) -> bool:
    """Whether the numbers count from 0 or from 1, in any order, with no gap."""
    values = set(map(whole_number, numbers))
    return values in (set(range(len(numbers))), set(range(1, len(numbers) + 1)))


def in_index_order(
    path: Path | str,
    indices: Sequence[str],
    names: Sequence[str],
    ids: Sequence[str] | None = None,
    lines: Sequence[int] | None = None,
) -> ClassList:
    """The classes of a file, sorted by their indices, which count from 0 or from 1."""
    values = [whole_number(index) for index in indices]
    first = 1 if len(values) in values and 0 not in values else 0
    positions: dict[int, int] = {}
    for at, value in enumerate(values):
        if value is None or value in positions or not 0 <= value - first < len(values):
            where = f"{path}, line {lines[at]}" if lines else path
            remedy = (
                "If this line is a header, write 'index' and 'name' in it."
                if lines and at == 0 and value is None
                else "List every class of the model, with its own index."
            )
            raise DataError(
                f"{where}: {names[at]!r} has the index {indices[at]!r}, but {len(values)} classes "
                f"need each of {first} to {first + len(values) - 1} once. {remedy}"
            )
        positions[value] = at
    order = [positions[value] for value in sorted(positions)]
    is_numbered = ids is None
    if is_numbered and first == 1:  # Labels that go with this list count from 1 too.
        ids = [str(value) for value in values]
    ordered_ids = tuple(ids[at] for at in order) if ids else None
    return ClassList(tuple(names[at] for at in order), ordered_ids, is_numbered=is_numbered)
