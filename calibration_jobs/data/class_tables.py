"""Class lists that are tables, with columns for name, index and id."""

from pathlib import Path

from ...models.base.errors import DataError
from .classes import WORDNET_ID, ClassList, are_indices, in_index_order
from .tables import Row, find_column, header_key, is_numbered_header, whole_number

_NAME_TITLES = (
    *("name", "classname", "labelname", "displayname", "categoryname", "label", "class"),
    *("category", "names", "classnames", "labels", "classes", "description", "words"),
)
_INDEX_TITLES = ("index", "idx", "classindex", "classidx", "labelindex", "number", "no", "nr")
_ID_TITLES = ("wnid", "wordnetid", "synset", "id", "classid", "labelid", "categoryid", "code")
_TITLES = {*_NAME_TITLES, *_INDEX_TITLES, *_ID_TITLES}
_HEADER_WITHIN_ROWS = 5


def classes_from_table(path: Path, rows: list[Row]) -> ClassList | None:
    """None unless there is a header, or a column of numbers or WordNet ids beside the names."""
    # numpy.savetxt writes its header as a comment.
    rows = [row for row in rows if not row.is_comment or _title_count(row) > 1]
    if len(rows) > 1 and _is_pandas_header(*rows[:2]):
        rows = rows[1:]
    header, rows = _split_off_header(path, rows)
    rows = [row for row in rows if row.cells != header]
    width = max((len(row.cells) for row in rows), default=0)
    columns = {at: cells for at in range(width) if any(cells := [row.cell(at) for row in rows])}
    # By majority, so that one bad index is reported and does not turn the table into a list.
    keys = [at for at, cells in columns.items() if sum(map(_is_key, cells)) > len(cells) / 2]
    if not header and (len(columns) < 2 or not keys):
        return None
    if not rows:
        return ClassList(())
    name, index, identifier = _choose_columns(header, columns, keys)
    for row in rows:
        if not row.cell(name):
            raise DataError(f"{path}, line {row.line}: the class has no name. Fill it in.")
    names = columns[name]
    # Without quotes, "tench, Tinca tinca" spills into the cells on its right.
    is_last = name == len(header) - 1 if header else name > max(keys)
    if is_last and len({len(row.cells) for row in rows}) > 1:
        names = [", ".join(row.cells[name:]) for row in rows]
    ids = None if identifier is None else columns.get(identifier)
    if index is None:
        return ClassList(tuple(names), tuple(ids) if ids else None)
    indices = [row.cell(index) for row in rows]
    return in_index_order(path, indices, names, ids, [row.line for row in rows])


def _choose_columns(
    header: list[str], columns: dict[int, list[str]], keys: list[int]
) -> tuple[int, int | None, int | None]:
    """The columns of name, index and id: by their titles, or else by what they hold."""
    wordnet = [at for at in keys if any(map(WORDNET_ID.fullmatch, columns[at]))]
    index = find_column(header, _INDEX_TITLES)
    identifier = _first(*wordnet, find_column(header, _ID_TITLES))
    words = [at for at in columns if at not in (*keys, index, identifier)]
    # In "label,description", it is the label that holds the numbers.
    word_titles = [title if at in words else "" for at, title in enumerate(header)]
    titled = find_column(word_titles, _NAME_TITLES), find_column(header, _NAME_TITLES)
    name = _first(*titled, *words, identifier)
    if name is None:
        name = max(columns)
    if index is None:
        numbers = [at for at in keys if at not in (name, *wordnet)]
        if header:  # Such a table may have other numbers, and ids need not count.
            numbers = [at for at in numbers if are_indices(columns[at])]
            numbers = [at for at in numbers if at == identifier or not _is_count_column(header, at)]
        index = _first(*numbers)
    return name, index, None if identifier == index else identifier


def _is_count_column(header: list[str], column: int) -> bool:
    """Whether a column to the right, with a title of no known meaning, is a count of something."""
    return 0 < column < len(header) and header_key(header[column]) not in _TITLES


def _split_off_header(path: Path, rows: list[Row]) -> tuple[list[str], list[Row]]:
    """The header, if there is one, and the rows below it. Titles above it are dropped."""
    keyed = [len(row.cells) > 1 and any(map(_is_key, row.cells)) for row in rows]
    first = keyed.index(True) if any(keyed) else len(rows)
    is_table = path.suffix.lower() in (".csv", ".tsv")
    for at, row in enumerate(rows[: min(first, _HEADER_WITHIN_ROWS)]):
        if any(keyed):
            is_header = len(row.cells) > 1 and _title_count(row) > 0
        else:
            # In the middle of a plain list, "label" or "name" is a class like any other.
            is_set_apart = row.line > rows[at - 1].line + 1 if at else is_table
            is_header = is_set_apart and find_column(row.cells, _NAME_TITLES) is not None
        if is_header or _title_count(row) > 1:
            return row.cells, rows[at + 1 :]
    if first == 0 or first > _HEADER_WITHIN_ROWS or sum(keyed) < 2 or not all(keyed[first:]):
        return [], rows
    above = rows[first - 1].cells
    if len(above) == 1:
        return [], rows[first:]
    # Above a list that starts at 1, unknown words may as well be class 0 with a bad index.
    starts_at_one = 1 in map(whole_number, rows[first].cells)
    return ([], rows[first - 1 :]) if starts_at_one else (above, rows[first:])


def _is_pandas_header(first: Row, second: Row) -> bool:
    """Above more numbers, "0,1" is a class with its index."""
    is_class = first.cells[0] and all(map(_is_key, second.cells))
    return is_numbered_header(first.cells) and not is_class


def _title_count(row: Row) -> int:
    return sum(header_key(cell) in _TITLES for cell in row.cells)


def _is_key(cell: str) -> bool:
    return whole_number(cell) is not None or WORDNET_ID.fullmatch(cell) is not None


def _first(*columns: int | None) -> int | None:
    return next((column for column in columns if column is not None), None)
