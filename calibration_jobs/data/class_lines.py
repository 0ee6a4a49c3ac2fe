"""Class lists with a name a line, bare or beside a bullet, an index or a WordNet id."""

import re
from pathlib import Path

from ...models.base.errors import DataError
from .classes import ClassList, are_indices, in_index_order

_MARK = r"(?P<mark> *(?:[-=]>|[:=→]) *| +[-–—] +{}| +)"
_INDEX_FIRST = re.compile(rf"\[?(?P<index>\d+){_MARK.format('| *[].)] +')}(?P<name>.+)")
_INDEX_LAST = re.compile(rf"(?!\d+:\d+$)(?P<name>.*?\S){_MARK.format('')}(?P<index>\d+),?")
_WORDNET_LINE = re.compile(r"(n\d{8})[ :]+(?:- )?([^\t]+)", re.IGNORECASE)
_CHANGED_STEMS = ("men", "feet", "teeth", "geese", "mice", "lice", "dice")
_BULLET = re.compile(r"[-*•]\s+")
_QUOTED = re.compile(r"""(?:'([^']+)'|"([^"]+)"|[“‘](.+)[”’]),?""")


def classes_from_wordnet_lines(lines: list[str]) -> ClassList | None:
    matches = [match for line in lines if (match := _WORDNET_LINE.fullmatch(line))]
    if len(matches) < len(lines):
        return None
    return ClassList(tuple(match[2] for match in matches), tuple(match[1] for match in matches))


def classes_from_lines(path: Path, lines: list[str]) -> ClassList:
    if re.search(r".[\[{][^]}]*$|^[\[{][^]}]+$", lines[0]):  # "dict_keys(['cat'"
        raise _unclear(path, f"{lines[0]!r:.60} looks like code, not like a name")
    if lines[0].endswith(":") and not any(line.endswith(":") for line in lines[1:]):
        lines = lines[1:] if len(lines[0]) > 1 else lines  # "Classes:"
    if all(map(_BULLET.match, lines)):
        lines = [_BULLET.sub("", line, count=1) for line in lines]
    for pattern in (_INDEX_FIRST, _INDEX_LAST):
        matches = [match for line in lines if (match := pattern.fullmatch(line))]
        if len(matches) > len(lines) / 2 and _are_indexed(path, matches, len(lines)):
            if odd := next((line for line in lines if not pattern.fullmatch(line)), None):
                raise _unclear(path, f"{odd!r} has no index, though other lines have one")
            names = [_unquoted(match["name"]) for match in matches]
            return in_index_order(path, [match["index"] for match in matches], names)
    return ClassList(tuple(map(_unquoted, lines)))


def _are_indexed(path: Path, matches: list[re.Match[str]], count: int) -> bool:
    """Whether the numbers are meant as indices, right or wrong, and not as part of the names."""
    numbers, names = [match["index"] for match in matches], [match["name"] for match in matches]
    repeats = len(names) - len(set(names))
    leads = matches[0].re is _INDEX_FIRST
    if repeats >= len(names) / 2 and not (leads and matches[0]["mark"] == ": "):
        return False  # "1 euro", "2 euro" and "grade 0", "grade 1"
    is_spaced = all(match["mark"].isspace() for match in matches)
    named = dict(zip(numbers, map(str.casefold, names), strict=True))
    one, two = named.get("1", ""), named.get("2", "")
    if is_spaced and two in (f"{one}s", f"{one}es"):
        return False  # "1 star", "2 stars"
    if not are_indices(numbers):
        # "0 cat", "2 dog" lacks a class, while "20 km/h", "5 t" and "4:3", "1:1" are names.
        are_small = sum(len(n) < 9 and int(n) <= count for n in numbers) > len(numbers) / 2
        return are_small and not repeats and not any(name[0].isdigit() for name in names)
    # Other plurals: "0 people", "1 person", "2 people", and "1 leaf", "2 leaves".
    are_alike = one[:2] == two[:2] or two in _CHANGED_STEMS
    rest_is_plural = all(two in name for number, name in named.items() if number != "1")
    may_count = two not in ("", one) and (named.get("0") == two or (are_alike and rest_is_plural))
    often_repeats = repeats > len(names) / 10 and not (leads and "0" in numbers)
    if is_spaced and (often_repeats or (leads and may_count)):
        raise _unclear(
            path, f"the number in {matches[-1][0]!r} may be an index or part of the name"
        )
    return True


def _unclear(path: Path, cause: str) -> DataError:
    return DataError(
        f"{path}: {cause}. Write every line as index, colon and whole name, such as '0: 1 star'."
    )


def _unquoted(name: str) -> str:
    quoted = _QUOTED.fullmatch(name)
    return "".join(quoted.groups("")) if quoted else name
