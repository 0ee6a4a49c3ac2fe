"""Files that list a model's classes: names a line, tables and JSON."""

import ast
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...models.errors import DataError
from .class_tables import classes_from_table
from .classes import WORDNET_ID, ClassList, are_indices, in_index_order
from .tables import parse_rows, read_text, whole_number

_NUMBERED_LINE = re.compile(r"(\d+)(?: *[:.)=] +| +|[:=])([^\t]+)")
_WORDNET_LINE = re.compile(r"(n\d{8})[ :]+([^\t]+)", re.IGNORECASE)
_JSON_START = re.compile(r"""\s*(\{|\[\s*["'\[{\d\]])""")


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
    if wordnet := _match_all(_WORDNET_LINE, lines):
        return ClassList(tuple(match[2] for match in wordnet), tuple(match[1] for match in wordnet))
    rows = list(parse_rows(text, path))
    if table := classes_from_table(path, rows):
        return table
    filled = [list(filter(None, row.cells)) for row in rows if not row.is_comment]
    if len(filled) == 1:  # "cat,dog,bird"
        return ClassList(tuple(filled[0]))
    if all(len(cells) == 1 for cells in filled):
        lines = [cells[0] for cells in filled]  # Without a spreadsheet's quotes and empty cells.
    elif any("\t" in line for line in lines):
        raise DataError(
            f"{path} has several columns, and it is unclear which holds the class names. "
            "Add a header line with 'name' and, if wanted, 'index' and 'id'."
        )
    numbered = _match_all(_NUMBERED_LINE, lines)
    indices, names = [match[1] for match in numbered], [match[2] for match in numbered]
    # "1 euro", "2 euro" and "20 km/h", "30 km/h" are names.
    if len(set(names)) > len(lines) / 2 and are_indices(indices):
        return in_index_order(path, indices, names)
    return ClassList(tuple(lines))


def _match_all(pattern: re.Pattern[str], lines: list[str]) -> list[re.Match[str]]:
    matches = [match for line in lines if (match := pattern.fullmatch(line))]
    return matches if len(matches) == len(lines) else []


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
            return in_index_order(path, [str(value) for value in values], keys)
        if None not in map(whole_number, keys):
            return in_index_order(path, keys, *_json_entries(path, values))
        if all(map(WORDNET_ID.fullmatch, keys)):
            return ClassList(_json_entries(path, values)[0], tuple(keys))
        if all(whole_number(str(value)) is not None for value in values):
            return in_index_order(path, [str(value) for value in values], keys)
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
