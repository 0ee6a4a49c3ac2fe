"""A model's classes in the order of its outputs, from the files and values that list them.

A file is a value in JSON, Python or YAML, or else a table, or else a name a line. What could be
read in two ways is refused.
"""

import ast
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from pathlib import Path
from typing import Any

import yaml

from ...models.base.errors import DataError
from .tables import (
    DELIMITER_LINE,
    Row,
    find_column,
    is_numbered_header,
    parse_rows,
    read_text,
    whole_number,
)

WORDNET_ID = re.compile(r"n\d{8}", re.IGNORECASE)
_NAME_TITLES = (
    *("name", "classname", "labelname", "displayname", "categoryname", "label", "class"),
    *("category", "names", "classnames", "labels", "classes", "description", "words"),
)
_INDEX_TITLES = ("index", "idx", "classindex", "classidx", "labelindex", "number", "no", "nr")
_ID_TITLES = ("wnid", "wordnetid", "synset", "id", "classid", "labelid", "categoryid", "code")
_TITLES = (*_NAME_TITLES, *_INDEX_TITLES, *_ID_TITLES)
_HEADER_WITHIN_ROWS = 5
_NAMES_FIRST, _INDICES_FIRST = ("label2id", "class_to_idx"), ("id2label", "idx_to_class")
_LIST_KEYS = (*_INDICES_FIRST, *_NAMES_FIRST, "classes", "labels", "names", "class_names")
# Comments and `classes =` may stand before it. "[0] cat" and "(none)" are lines.
_VALUE_START = re.compile(
    r"""(?:\s*+#.*+)*+\s*(?:\w+ *= *)?"""
    r"""(?=\{\s*\S|\[\s*[]"'“‘[{(]|\[\s*\d++(?!] +\S)|\(+\s*(?:\d+, *)?["'])"""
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
_MARK = r"(?P<mark>\s*(?:[-=]>|[:=→])\s*|\s+[-–—]\s+{}|\s+)"
_INDEX_FIRST = re.compile(r"\[?(?P<index>\d+)" + _MARK.format(r"|\s*[].)]\s+") + "(?P<name>.+)")
_INDEX_LAST = re.compile(rf"(?!\d+:\d+$)(?P<name>.*?\S){_MARK.format('')}(?P<index>\d+),?")
_WORDNET_LINE = re.compile(r"(n\d{8})[ \xa0:]+(?:-\s)?([^\t]+)", re.IGNORECASE)
_BULLET = re.compile(r"[-*•]\s+")
_QUOTED = re.compile(r"""(?:'([^']+)'|"([^"]+)"|[“‘](.+)[”’]),?""")
_TABLE_SUFFIXES = (".csv", ".tsv")
_FORMS = 'Write ["cat", "dog"], {"0": "cat", "1": "dog"} or {"cat": 0, "dog": 1}.'


@dataclass(frozen=True)
class ClassList:
    """Names may repeat: ImageNet has a bird and a machine called "crane"."""

    names: tuple[str, ...]
    # What data sets call the classes, such as WordNet ids.
    ids: tuple[str, ...] | None = None
    aliases: tuple[tuple[str, ...], ...] | None = None
    # Whether its file put a number beside each name, and no id.
    is_numbered: bool = field(default=False, compare=False)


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


def classes_from_value(origin: Path | str, content: Any, key: str = "") -> ClassList:
    """From a list or a mapping. The `key` that it stood under may say which side is the index."""
    if isinstance(content, list | tuple):
        return ClassList(_names(origin, content))
    if isinstance(content, Mapping):
        for inner in _LIST_KEYS:
            if isinstance(content.get(inner), Mapping | list):
                return classes_from_value(origin, content[inner], inner)
        keys, values = [str(each).strip() for each in content], list(content.values())
        texts, are_numbers = list(map(str, values)), all(isinstance(x, Real) for x in values)
        if key in _INDICES_FIRST or not (are_numbers or key in _NAMES_FIRST):
            if None not in map(whole_number, keys):
                return _in_index_order(origin, keys, *_names_and_ids(origin, values))
            if all(map(WORDNET_ID.fullmatch, keys)):
                return ClassList(_names(origin, values), tuple(keys))
        elif key not in _NAMES_FIRST and _counts_on_both_sides(content):
            raise DataError(f"{origin}: either side may be the index. List the names in order.")
        if are_numbers or None not in map(whole_number, texts):
            return _in_index_order(origin, texts, _names(origin, keys))
    raise DataError(f"{origin} holds no class list. {_FORMS}")


def _counts_on_both_sides(numbers: Mapping[Any, Any]) -> bool:
    """As {0: 1, 1: 2} does. ImageFolder's class_to_idx is clear: text, to indices from 0."""
    if 0 in numbers.values() and all(isinstance(key, str) for key in numbers):
        return False
    keys = list(map(str, numbers))
    return "0" in keys and _are_indices(keys) and keys != list(map(str, numbers.values()))


def _names_and_ids(origin: Path | str, values: list[Any]) -> list[tuple[str, ...]]:
    """Names alone, or with the ids of Keras' pairs. In ["cat", "pet"], either may be the name."""
    if all(isinstance(x, list | tuple) and len(x) == 2 and _is_key(str(x[0])) for x in values):
        return [_names(origin, [pair[at] for pair in values]) for at in (1, 0)]
    return [_names(origin, values)]


def _names(origin: Path | str, values: Sequence[Any]) -> tuple[str, ...]:
    for value in values:
        if not isinstance(value, str | Real) or not str(value).strip():
            kind = ", but a pair or a record" * isinstance(value, list | tuple | Mapping)
            raise DataError(f"{origin}: {value!r:.60} is not a class name{kind}. {_FORMS}")
    return tuple(str(value).strip() for value in values)


def _in_index_order(
    path: Path | str,
    indices: Sequence[str],
    names: Sequence[str],
    ids: Sequence[str] | None = None,
    *,
    lines: Sequence[int] | None = None,
) -> ClassList:
    """The classes of a file, sorted by their indices, which count from 0 or from 1."""
    numbers = [whole_number(index) for index in indices]
    first = 1 if len(numbers) in numbers and 0 not in numbers else 0
    free = set(range(first, first + len(numbers)))
    for at, number in enumerate(numbers):
        if number not in free:
            where = f"{path}, line {lines[at]}" if lines else path
            raise DataError(
                f"{where}: {names[at]!r} has the index {indices[at]!r}, but {len(numbers)} classes "
                f"need each of {first} to {first + len(numbers) - 1} once. Give every class of the "
                "model its own index. If this line is a header, write 'index' and 'name' in it."
            )
        free.remove(number)
    order, is_numbered = _order_of(indices), ids is None
    if is_numbered and first == 1:  # Labels that go with this list count from 1 too.
        ids = list(map(str, numbers))
    ordered_ids = tuple(ids[at] for at in order) if ids else None
    return ClassList(tuple(names[at] for at in order), ordered_ids, is_numbered=is_numbered)


def _are_indices(numbers: Sequence[str]) -> bool:
    """Whether the numbers count from 0 or from 1, in any order, with no gap."""
    values = set(map(whole_number, numbers))
    return values in (set(range(len(numbers))), set(range(1, len(numbers) + 1)))


def _order_of(numbers: Sequence[str]) -> tuple[int, ...]:
    return tuple(sorted(range(len(numbers)), key=lambda at: whole_number(numbers[at]) or 0))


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
    if isinstance(content, dict) and re.search(r"""(?m)^['"]\d+['"]: \d""", text):
        return {"class_to_idx": content}  # Only its quotes show that '10': 2 starts with the name.
    return content if isinstance(content, list | dict) else None


def _from_text(path: Path, text: str) -> ClassList:
    lines = [line.strip() for line in DELIMITER_LINE.sub("", text).split("\n")]
    lines = [line for line in lines if line and not line.startswith("# ")]
    wordnet = [match for line in lines if (match := _WORDNET_LINE.fullmatch(line))]
    if len(wordnet) == len(lines):
        return ClassList(tuple(match[2] for match in wordnet), tuple(match[1] for match in wordnet))
    is_table = path.suffix.lower() in _TABLE_SUFFIXES or DELIMITER_LINE.match(text)
    if not is_table and _may_be_decimals(lines):
        raise _unclear(path, f"{lines[0]!r} may be one name, or an index and a name")
    rows = list(parse_rows(text, path))
    filled = [list(filter(None, row.cells)) for row in rows if not row.is_comment]
    is_line_of_numbers = len(filled) == 1 and None not in map(whole_number, filled[0][:2])
    if not is_line_of_numbers and (table := _from_table(path, rows)):
        return table
    if len(filled) == 1:  # "cat,dog,bird"
        lines = filled[0]
        if re.search("[:=]", lines[0]) and not all(re.search("[:=]", x) for x in lines):
            raise _unclear(path, f"{lines[0]!r:.60} may be a title and a name")
    elif all(len(cells) == 1 for cells in filled):
        if is_table or all(x[-1] in ",;" for x in lines[:-1]):
            lines = [cells[0] for cells in filled]  # Without a spreadsheet's quotes and gaps.
    elif any("\t" in line for line in lines) or (is_table and min(map(len, filled)) > 1):
        raise _unclear_columns(path)
    return _from_lines(path, lines) if lines else ClassList(())


def _may_be_decimals(lines: list[str]) -> bool:
    """As "0,5 l" and "1,5 l" may. "0,0" to "9,9" are digits, each beside its index."""
    digits = [f"{at},{at}" for at in range(len(lines))]
    return len(lines) > 1 and lines != digits and all(re.match(r"\d+,\d", x) for x in lines)


def _from_table(path: Path, rows: list[Row]) -> ClassList | None:
    """None unless there is a header, or a column of numbers or WordNet ids beside the names."""
    header, rows = _split_off_header(path, rows)
    if not rows:
        return ClassList(())
    width = max(len(row.cells) for row in rows)
    columns = {at: cells for at in range(width) if any(cells := [row.cell(at) for row in rows])}
    # By majority, so that one bad index is reported and does not turn the table into a list.
    keys = [at for at, cells in columns.items() if sum(map(_is_key, cells)) > len(cells) / 2]
    if not header and (len(columns) < 2 or not keys):
        return None
    if width > len(header) if header else len(columns) > len(keys) + 1:
        raise _unclear_columns(path)
    name, index, identifier = _choose_columns(path, header, columns, keys)
    for row in rows:
        if not row.cell(name):
            where = f"{path}, line {row.line}"
            raise DataError(f"{where}: the class has no name. Fill it in, or delete a title.")
    ids = None if identifier is None else columns.get(identifier)
    if index is None:
        return ClassList(tuple(columns[name]), tuple(ids) if ids else None)
    indices = [row.cell(index) for row in rows]
    return _in_index_order(path, indices, columns[name], ids, lines=[row.line for row in rows])


def _split_off_header(path: Path, rows: list[Row]) -> tuple[list[str], list[Row]]:
    """The header, if there is one, and the rows below it. Titles above it are dropped."""
    # numpy.savetxt writes its header as a comment.
    rows = [row for row in rows if not row.is_comment or sum(map(_is_title, row.cells)) > 1]
    if len(rows) > 1 and is_numbered_header(rows[0].cells):
        # Above more numbers, "0,1" is a class with its index.
        return [], rows if rows[0].cells[0] and all(map(_is_key, rows[1].cells)) else rows[1:]
    keyed = (at for at, row in enumerate(rows) if row.cells[1:] and any(map(_is_key, row.cells)))
    first = next(keyed, len(rows))

    def is_header(at: int) -> bool:
        # In a plain list, "label" or "name" is a class like any other.
        row, is_table = rows[at], path.suffix.lower() in _TABLE_SUFFIXES
        is_set_apart = is_table and (at == 0 or row.line > rows[at - 1].line + 1)
        is_above_keys = len(row.cells) > 1 and first < len(rows)
        has_name = find_column(row.cells, _NAME_TITLES) is not None
        return has_name and (is_set_apart or is_above_keys or sum(map(_is_title, row.cells)) > 1)

    if not (headers := list(filter(is_header, range(min(first, _HEADER_WITHIN_ROWS))))):
        return [], rows
    at = max(headers, key=lambda at: len(rows[at].cells))
    return rows[at].cells, [row for row in rows[at + 1 :] if row.cells != rows[at].cells]


def _choose_columns(
    path: Path, header: list[str], columns: dict[int, list[str]], keys: list[int]
) -> tuple[int, int | None, int | None]:
    """The columns of name, index and id: by their titles, or else by what they hold."""
    wordnet = [at for at in keys if any(map(WORDNET_ID.fullmatch, columns[at]))]
    identifier = _first(*wordnet, find_column(header, _ID_TITLES))
    # In "label,description", it is the label that holds the numbers.
    word_titles = ["" if at in keys else title for at, title in enumerate(header)]
    titled = find_column(word_titles, _NAME_TITLES), find_column(header, _NAME_TITLES)
    name = _first(*titled, *(at for at in columns if at not in keys), identifier, max(columns)) or 0
    if (index := find_column(header, _INDEX_TITLES)) is not None:
        return name, index, identifier
    numbers = [at for at in keys if at not in (name, *wordnet)]
    counting = [at for at in numbers if _are_indices(columns[at])]
    if header:  # Such a table may have other numbers, and ids need not count.
        numbers = [at for at in counting if at == 0 or _is_title(header[at])]
    index = _first(*numbers)
    orders = {_order_of(columns[at]) for at in counting}
    if index is None and orders:  # The rows then give the order.
        orders.add(tuple(range(len(columns[counting[0]]))))
    if len(orders) > 1:
        raise _unclear_columns(path)
    return name, index, None if identifier == index else identifier


def _unclear_columns(path: Path) -> DataError:
    return DataError(
        f"{path}: it is unclear which column holds the class names, and which, if any, numbers the "
        "model's outputs. Add a header line with 'name', 'index' and a title for each other "
        "column, and put quotation marks around names that hold the delimiter."
    )


def _is_title(cell: str) -> bool:
    return find_column([cell], _TITLES) is not None


def _is_key(cell: str) -> bool:
    return whole_number(cell) is not None or WORDNET_ID.fullmatch(cell) is not None


def _first(*columns: int | None) -> int | None:
    return next((column for column in columns if column is not None), None)


def _from_lines(path: Path, lines: list[str]) -> ClassList:
    if re.search(r".[\[{][^]}]*$|^[\[{][^]}]+$", lines[0]):  # "dict_keys(['cat'"
        raise _unclear(path, f"{lines[0]!r:.60} looks like code, not like a name")
    if remarked := next((line for line in lines if " # " in line), None):
        raise DataError(f"{path}: {remarked!r:.60} may end in a comment. Delete it, or use JSON.")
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
                raise _unclear(path, f"the number in {lines[-1]!r} may be part of the name")
            names = _unquoted([match["name"] for match in matches])
            return _in_index_order(path, [match["index"] for match in matches], names)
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
    return _are_indices(numbers) or (are_small and not any(name[0].isdigit() for name in names))


def _is_certainly_numbered(matches: list[re.Match[str]]) -> bool:
    marks, names = {match["mark"] for match in matches}, [match["name"] for match in matches]
    if matches[0].re is _INDEX_LAST:  # Not "Apollo 2" or "Apollo - 2".
        return all(mark.strip().strip("-–—") for mark in marks)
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
