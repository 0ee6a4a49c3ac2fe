"""Files that list a model's classes: names a line, tables, and JSON, YAML or Python values."""

import ast
import json
import re
from collections.abc import Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import Any

import yaml

from ...models.base.errors import DataError
from .class_tables import classes_from_table
from .classes import WORDNET_ID, ClassList, are_indices, in_index_order
from .tables import parse_rows, read_text, whole_number

_NAMES_FIRST, _INDICES_FIRST = ("label2id", "class_to_idx"), ("id2label", "idx_to_class")
_LIST_KEYS = (*_INDICES_FIRST, *_NAMES_FIRST, "classes", "labels", "names", "class_names")
# Comments and `classes =` may stand before it. "[0] cat" and "(none)" are lines.
_VALUE_START = re.compile(
    r"""(?:\s*+#.*+)*+\s*(?:\w+ *= *)?(?=\{\s*\S|\[\s*[]"'[{]|\[\s*\d++(?!] +\S)|\(\s*["'])"""
)
_YAML_SIGN = re.compile(
    rf"""\A (?:\s*+\#.*+)*+ \s*+ ---[ ]*$
    | ^(?:{"|".join(_LIST_KEYS)}): (?:[ ]*[\[{{] | \s*\n\s*-[ ] | \s*\n[ ]+\S+:[ ])
    | ^[ ]*+ (?:- | [^:\#\n]++:) [ ] [^\#\n]* [ \t]\#(?!\d)  # an item with a comment
    | ^-[ ](?:name|id):[ ]""",
    re.MULTILINE | re.VERBOSE,
)
# NumPy prints no commas, and Python would join such names into one.
_NO_COMMA = re.compile(r"""(?<=[^\s,:[({]['"])\s+(?=['"])""")
_MARK = r"(?P<mark> *(?:[-=]>|[:=→]) *| +[-–—] +{}| +)"
_INDEX_FIRST = re.compile(rf"\[?(?P<index>\d+){_MARK.format('| *[].)] +')}(?P<name>.+)")
_INDEX_LAST = re.compile(rf"(?!\d+:\d+$)(?P<name>.*?\S){_MARK.format('')}(?P<index>\d+),?")
_WORDNET_LINE = re.compile(r"(n\d{8})[ :]+(?:- )?([^\t]+)", re.IGNORECASE)
_BULLET = re.compile(r"[-*•]\s+")
_QUOTED = re.compile(r"""(?:'([^']+)'|"([^"]+)"|[“‘](.+)[”’]),?""")


def read_class_list(path: str | Path) -> ClassList:
    path = Path(path)
    text = read_text(path)
    start = _VALUE_START.match(text)
    if start or path.suffix.lower() == ".json":
        classes = classes_from_value(path, _parse_json(path, text, start.end() if start else 0))
    elif (content := _parse_yaml(path, text)) is not None:
        classes = classes_from_value(path, content)
    else:
        classes = _from_text(path, text)
    if not classes.names:
        raise DataError(f"{path} lists no classes. Write one name a line, in the model's order.")
    return classes


def _from_text(path: Path, text: str) -> ClassList:
    lines = [line.strip() for line in text.split("\n")]
    lines = [line for line in lines if line and not line.startswith("# ")]
    if wordnet := _from_wordnet_lines(lines):
        return wordnet
    rows = list(parse_rows(text, path))
    if table := classes_from_table(path, rows):
        return table
    filled = [list(filter(None, row.cells)) for row in rows if not row.is_comment]
    if len(filled) == 1:  # "cat,dog,bird"
        lines = filled[0]
    elif all(len(cells) == 1 for cells in filled):
        if path.suffix.lower() in (".csv", ".tsv") or all(x[-1] in ",;" for x in lines[:-1]):
            lines = [cells[0] for cells in filled]  # Without a spreadsheet's quotes and gaps.
    elif any("\t" in line for line in lines):
        raise DataError(
            f"{path} has several columns, and it is unclear which holds the class names. "
            "Add a header line with 'name' and, if wanted, 'index' and 'id'."
        )
    return _from_lines(path, lines) if lines else ClassList(())


def _parse_json(path: Path, text: str, start: int) -> Any:
    try:
        return json.loads("\n" * text.count("\n", 0, start) + text[start:])
    except (ValueError, RecursionError) as error:
        try:  # What print(class_to_idx) gives.
            return ast.literal_eval(_NO_COMMA.sub(",", text[start:].strip()))
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            raise DataError(
                f"{path}, line {getattr(error, 'lineno', 1)}: this is not valid JSON "
                f"({getattr(error, 'msg', 'too deep or too long')}). "
                "Mend it, or write one class name a line."
            ) from error


def _parse_yaml(path: Path, text: str) -> Any:
    """None unless the file is a list or a mapping in YAML, by its suffix or by its marks."""
    is_bracketed = re.fullmatch(r"\s*\[[^][]*]\s*", text)
    if not (path.suffix.lower() in (".yaml", ".yml") or is_bracketed or _YAML_SIGN.search(text)):
        return None
    try:
        # This loader leaves no, on and 007 as they are written.
        content = yaml.load(text.expandtabs(4), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        detail = " ".join(str(error).replace('in "<unicode string>",', "at").split())
        raise DataError(
            f"{path} is not valid YAML: {detail} Mend it, or write one name a line in a .txt file."
        ) from error
    return content if isinstance(content, list | dict) else None


def classes_from_value(origin: Path | str, content: Any, key: str = "") -> ClassList:
    """From a list or a mapping. The `key` that it stood under may say which side is the index."""
    if isinstance(content, Mapping):
        for inner in _LIST_KEYS:
            if isinstance(content.get(inner), Mapping | list):
                return classes_from_value(origin, content[inner], inner)
        keys, values = [str(each).strip() for each in content], list(content.values())
        are_numbers = all(isinstance(value, Real) for value in values)
        if key in _INDICES_FIRST or not (are_numbers or key in _NAMES_FIRST):
            if None not in map(whole_number, keys):
                return in_index_order(origin, keys, *_entries(origin, values))
            if all(map(WORDNET_ID.fullmatch, keys)):
                return ClassList(_entries(origin, values)[0], tuple(keys))
        if are_numbers or None not in map(whole_number, map(str, values)):
            return in_index_order(origin, list(map(str, values)), *_entries(origin, keys))
    elif isinstance(content, list | tuple):
        return ClassList(*_entries(origin, content))
    raise DataError(
        f'{origin} holds no class list. Write ["cat", "dog"], {{"0": "cat", "1": "dog"}} '
        'or {"cat": 0, "dog": 1}.'
    )


def _entries(
    origin: Path | str, entries: Sequence[Any]
) -> tuple[tuple[str, ...], tuple[str, ...] | None]:
    """Names and ids, from plain names or from Keras' pairs of id and name."""
    if entries and all(isinstance(entry, list | tuple) and len(entry) == 2 for entry in entries):
        ids, names = zip(*entries, strict=True)
        return _entries(origin, names)[0], _entries(origin, ids)[0]
    for entry in entries:
        if not isinstance(entry, str | Real) or not str(entry).strip():
            raise DataError(f"{origin}: {entry!r:.60} is not a class name. Write each as text.")
    return tuple(str(entry).strip() for entry in entries), None


def _from_wordnet_lines(lines: list[str]) -> ClassList | None:
    matches = [match for line in lines if (match := _WORDNET_LINE.fullmatch(line))]
    if len(matches) < len(lines):
        return None
    return ClassList(tuple(match[2] for match in matches), tuple(match[1] for match in matches))


def _from_lines(path: Path, lines: list[str]) -> ClassList:
    if re.search(r".[\[{][^]}]*$|^[\[{][^]}]+$", lines[0]):  # "dict_keys(['cat'"
        raise _unclear(path, f"{lines[0]!r:.60} looks like code, not like a name")
    if lines[0].endswith(":") and not any(line.endswith(":") for line in lines[1:]):
        lines = lines[1:] if len(lines[0]) > 1 else lines  # "Classes:"
    if all(map(_BULLET.match, lines)):
        lines = [_BULLET.sub("", line, count=1) for line in lines]
    for pattern in (_INDEX_FIRST, _INDEX_LAST):
        matches = [match for line in lines if (match := pattern.fullmatch(line))]
        if len(matches) > len(lines) / 2 and _looks_numbered(matches, len(lines)):
            if odd := next((line for line in lines if not pattern.fullmatch(line)), None):
                raise _unclear(path, f"{odd!r} has no index, though other lines have one")
            if not _is_certainly_numbered(matches):
                cause = f"the number in {lines[-1]!r} may be an index or part of the name"
                raise _unclear(path, cause)
            names = _unquoted([match["name"] for match in matches])
            return in_index_order(path, [match["index"] for match in matches], names)
    return ClassList(_unquoted(lines))


def _looks_numbered(matches: list[re.Match[str]], count: int) -> bool:
    """Whether the numbers could be meant as indices, right or wrong."""
    numbers, names = [match["index"] for match in matches], [match["name"] for match in matches]
    if all(match.re is _INDEX_FIRST and match["mark"] == ": " for match in matches):
        return True
    is_spaced = all(match["mark"].isspace() for match in matches)
    if len(set(names)) <= len(names) / 2:
        return False  # Only the numbers tell "grade 0" from "grade 1".
    if is_spaced and all(name.startswith(min(names)) for name in names):
        return False  # "1 star", "2 stars"
    # "0 cat", "2 dog" lacks a class, while "20 km/h", "5 t" and "4:3", "1:1" are names.
    are_small = sum(len(n) < 9 and int(n) <= count for n in numbers) > len(numbers) / 2
    return are_indices(numbers) or (are_small and not any(name[0].isdigit() for name in names))


def _is_certainly_numbered(matches: list[re.Match[str]]) -> bool:
    marks, names = {match["mark"] for match in matches}, [match["name"] for match in matches]
    if matches[0].re is _INDEX_LAST:  # Not "Apollo 2" or "Apollo - 2".
        return all(mark.strip(" -–—") for mark in marks)
    if marks != {": "} and all(name[0].isdigit() for name in names):
        return False  # "1:1", "2:3" and "1 - 5", "2 - 9"
    return not any(map(str.isspace, marks))  # Nothing tells "0 cat" from "0 days".


def _unclear(path: Path, cause: str) -> DataError:
    return DataError(
        f"{path}: {cause}. Write every line as index, colon and whole name, such as '0: 1 star'."
    )


def _unquoted(names: list[str]) -> tuple[str, ...]:
    """Quotation marks that only some names have belong to those names."""
    quoted = [match for name in names if (match := _QUOTED.fullmatch(name))]
    if len(quoted) < len(names):
        return tuple(names)
    return tuple("".join(match.groups("")) for match in quoted)
