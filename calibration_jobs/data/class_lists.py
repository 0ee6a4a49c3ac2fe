"""A model's classes, in the order of its outputs, and the files that list them."""

import ast
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...models.errors import DataError
from .tables import Row, find_column, header_key, parse_rows, read_text, whole_number

WORDNET_ID = re.compile(r"n\d{8}", re.IGNORECASE)

_NAME_TITLES = (
    *("name", "classname", "labelname", "displayname", "categoryname", "label", "class"),
    *("category", "names", "classnames", "labels", "classes", "description", "words"),
)
_INDEX_TITLES = ("index", "idx", "classindex", "classidx", "labelindex", "number", "no", "nr")
_ID_TITLES = ("wnid", "wordnetid", "synset", "id", "classid", "labelid", "categoryid", "code")
_NUMBERED_LINE = re.compile(r"(\d+)(?:\s*[:.)=]\s+|\s+|[:=])(\S.*)")
_WORDNET_LINE = re.compile(r"(n\d{8})[\s:]+(\S.*)", re.IGNORECASE)
_JSON_START = re.compile(r"""\s*(\{|\[\s*["'\[{\d\]])""")


@dataclass(frozen=True)
class ClassList:
    """Names may repeat: ImageNet has a bird and a machine called "crane"."""

    names: tuple[str, ...]
    # What data sets call the classes, such as WordNet ids.
    ids: tuple[str, ...] | None = None
    aliases: tuple[tuple[str, ...], ...] | None = None


def read_class_list(path: str | Path) -> ClassList:
    """Read names a line, a table, or JSON."""
    path = Path(path)
    text = read_text(path)
    if path.suffix.lower() == ".json" or _JSON_START.match(text):
        classes = _from_json(path, _parse_json(path, text))
    else:
        classes = _from_text(path, text)
    if not classes.names:
        raise DataError(f"{path} lists no classes. Write one name a line, in the model's order.")
    return classes


def _from_text(path: Path, text: str) -> ClassList:
    lines = [line.strip() for line in text.split("\n")]
    lines = [line for line in lines if line and not line.startswith("# ")]
    if not lines:
        return ClassList(())
    if wordnet := _match_all(_WORDNET_LINE, lines, unless="\t"):
        return ClassList(tuple(match[2] for match in wordnet), tuple(match[1] for match in wordnet))
    rows = [row for row in parse_rows(text, path) if not _is_comment(row)]
    if table := _from_table(path, rows):
        return table
    if len(rows) == 1:
        return ClassList(tuple(filter(None, rows[0].cells)))
    if all(len(list(filter(None, row.cells))) == 1 for row in rows):
        lines = [row.cells[-1] for row in rows]  # Without a spreadsheet's quotes and empty cells.
    elif any("\t" in line for line in lines):
        raise DataError(
            f"{path} has several columns, and it is unclear which holds the class names. "
            "Add a header line with 'name' and, if wanted, 'index' and 'id'."
        )
    numbered = _match_all(_NUMBERED_LINE, lines, unless="\t")
    # "1 euro", "2 euro" and "20 km/h", "30 km/h" are names.
    if numbered and len({match[2] for match in numbered}) > len(lines) / 2:
        numbers = [match[1] for match in numbered]
        if _counts_classes(numbers):
            return _in_order(path, numbers, [match[2] for match in numbered])
    return ClassList(tuple(lines))


def _match_all(pattern: re.Pattern[str], lines: list[str], unless: str) -> list[re.Match[str]]:
    matches = [match for line in lines if unless not in line and (match := pattern.fullmatch(line))]
    return matches if len(matches) == len(lines) else []


def _is_comment(row: Row) -> bool:
    return row.cells[0].startswith("# ") and not _is_header(row)


def _is_header(row: Row) -> bool:
    titles = {*_NAME_TITLES, *_INDEX_TITLES, *_ID_TITLES}
    keys = [header_key(cell) for cell in row.cells if cell]
    return sum(key in titles for key in keys) >= min(2, len(keys))


def _from_table(path: Path, rows: list[Row]) -> ClassList | None:
    """The classes of a table with a header, or with a column of indices or WordNet ids."""
    header, rows = _split_off_header(path, rows)
    width = max((len(row.cells) for row in rows), default=0)
    columns = {at: [row.cell(at) for row in rows] for at in range(max(width, len(header)))}
    columns = {at: cells for at, cells in columns.items() if any(cells)}
    if not header and len(columns) < 2:
        return None
    numeric = [at for at, cells in columns.items() if None not in map(whole_number, cells)]
    wordnet = [at for at, cells in columns.items() if all(map(WORDNET_ID.fullmatch, cells))]
    index, identifier = find_column(header, _INDEX_TITLES), find_column(header, _ID_TITLES)
    if identifier is None:
        identifier = next(iter(wordnet), None)
    if not header and not numeric and identifier is None:
        return None
    words = [at for at in columns if at not in (*numeric, index, identifier)]
    # In "label,name" or "class,description", the first may hold the numbers.
    name = find_column([title * (at in words) for at, title in enumerate(header)], _NAME_TITLES)
    if name is None:
        name = next(iter(words), find_column(header, _NAME_TITLES))
    if name is None:
        name = identifier if identifier is not None else max(columns, default=0)
    if index is None:
        others = [at for at in numeric if at != name]
        counting = [at for at in others if _counts_classes(columns[at])]
        index = next(iter(counting or ([] if header else others)), None)
    if identifier == index:
        identifier = None
    for row in rows:
        if not row.cell(name):
            raise DataError(f"{path}, line {row.line}: the class has no name. Fill it in.")
    # Commas without quotes spread "tench, Tinca tinca" over the cells to the right.
    spreads = name == len(header) - 1 if header else words and max(numeric + wordnet) < name
    spreads = spreads and len({len(row.cells) for row in rows}) > 1
    names = [", ".join(row.cells[name:]) if spreads else row.cell(name) for row in rows]
    ids = columns.get(identifier) if identifier is not None else None
    if index is None:
        return ClassList(tuple(names), tuple(ids) if ids else None)
    return _in_order(
        path, [row.cell(index) for row in rows], names, ids, [row.line for row in rows]
    )


def _split_off_header(path: Path, rows: list[Row]) -> tuple[list[str], list[Row]]:
    def has_key(row: Row) -> bool:
        keys = (whole_number(cell) is not None or WORDNET_ID.fullmatch(cell) for cell in row.cells)
        return len(row.cells) > 1 and any(keys)

    first = next((at for at, row in enumerate(rows) if has_key(row)), len(rows))
    is_table = path.suffix.lower() in (".csv", ".tsv")
    for at in reversed(range(min(first, 10))):
        row = rows[at]
        # Further down in a plain list, "label" or "name" is a class like any other.
        may_be_header = len(row.cells) > 1 or (is_table and at == 0) or _follows_gap(rows, at)
        if _is_header(row) and may_be_header:
            return row.cells, [below for below in rows[at + 1 :] if below.cells != row.cells]
    if 0 < first < len(rows) - 1 and all(map(has_key, rows[first:])):
        above = rows[first - 1].cells
        return above if len(above) > 1 else [], rows[first:]
    return [], rows


def _follows_gap(rows: list[Row], at: int) -> bool:
    return 0 < at < 4 and rows[at].line > rows[at - 1].line + 1 and rows[at + 1 :] != []


def _counts_classes(numbers: Sequence[str]) -> bool:
    values = set(map(whole_number, numbers))
    return values in (set(range(len(numbers))), set(range(1, len(numbers) + 1)))


def _in_order(
    path: Path,
    numbers: Sequence[str],
    names: Sequence[str],
    ids: Sequence[str] | None = None,
    lines: Sequence[int] | None = None,
) -> ClassList:
    """Classes sorted by their numbers, which count from 0 or from 1."""
    values = [whole_number(number) for number in numbers]
    first = 0 if 0 in values else 1
    positions: dict[int, int] = {}
    for at, value in enumerate(values):
        if value is None or value in positions or not 0 <= value - first < len(values):
            where = f"{path}, line {lines[at]}" if lines else path
            raise DataError(
                f"{where}: {names[at]!r} has the index {numbers[at]!r}, but {len(values)} classes "
                f"need each of {first} to {first + len(values) - 1} once. "
                "List every class of the model, with its own index."
            )
        positions[value] = at
    order = [positions[value] for value in sorted(positions)]
    if ids is None and first == 1:  # Labels that go with this list count from 1 too.
        ids = [str(value) for value in values]
    return ClassList(
        tuple(names[at] for at in order), tuple(ids[at] for at in order) if ids else None
    )


def _parse_json(path: Path, text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        try:
            return ast.literal_eval(text.strip())  # What print(class_to_idx) gives.
        except (ValueError, SyntaxError, TypeError):
            raise DataError(
                f"{path}, line {error.lineno}: this is not valid JSON ({error.msg}). "
                "Mend it, or write one class name a line."
            ) from error


def _from_json(path: Path, content: Any) -> ClassList:
    if isinstance(content, dict):
        for key in ("id2label", "label2id", "class_to_idx", "classes", "labels", "names"):
            if isinstance(content.get(key), dict | list):
                return _from_json(path, content[key])
        keys, values = [str(key).strip() for key in content], list(content.values())
        if all(type(value) in (int, float) for value in values):
            return _in_order(path, [str(value) for value in values], keys)
        if None not in map(whole_number, keys):
            return _in_order(path, keys, *_json_entries(path, values))
        if all(map(WORDNET_ID.fullmatch, keys)):
            return ClassList(_json_entries(path, values)[0], tuple(keys))
        if all(whole_number(str(value)) is not None for value in values):
            return _in_order(path, [str(value) for value in values], keys)
    elif isinstance(content, list | tuple):
        return ClassList(*_json_entries(path, content))
    raise DataError(
        f'{path} holds no class list. Write ["cat", "dog"], {{"0": "cat", "1": "dog"}} '
        'or {"cat": 0, "dog": 1}.'
    )


def _json_entries(
    path: Path, entries: Sequence[Any]
) -> tuple[tuple[str, ...], tuple[str, ...] | None]:
    """Names and ids, from plain names or from Keras' pairs of id and name."""
    if entries and all(isinstance(entry, list | tuple) and len(entry) == 2 for entry in entries):
        ids, names = zip(*entries, strict=True)
        return _json_entries(path, names)[0], _json_entries(path, ids)[0]
    for entry in entries:
        if not isinstance(entry, str | int | float) or not str(entry).strip():
            raise DataError(f"{path}: {entry!r:.60} is not a class name. Write each as text.")
    return tuple(str(entry).strip() for entry in entries), None
