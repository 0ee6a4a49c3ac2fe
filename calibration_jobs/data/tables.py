"""Text files and tables, as people and spreadsheets save them."""

import csv
import io
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from ...models.base.errors import DataError
from ...models.io.text import decode_text

# What R, pandas, databases and spreadsheets write for no value. "None" is often a class.
GAP_WORDS = frozenset({"NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "\\N"})
# In order of preference: commas also occur inside names and numbers.
_DELIMITERS = "\t;,|"
_SAMPLE_LINES = 100
# Not "1,000" or "1.000", which may be a thousand.
_NUMBER = re.compile(r"[+-]?(?![1-9]\d{0,2}[.,]000$)\d{1,18}([.,]\d+)?([eE][+-]\d\d)?")
# Excel's first line, which names the delimiter.
DELIMITER_LINE = re.compile(r'\A"?sep=(.)"?[,;\t ]*$', re.MULTILINE | re.IGNORECASE)
_CODE_FENCE = re.compile(r"^```\w*$", re.MULTILINE)
_WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_LARGEST_TEXT_BYTES = 1 << 30
_HEAD_BYTES = 4096


class Row(NamedTuple):
    """Trimmed cells, of which the last is not empty."""

    line: int
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""

    @property
    def is_comment(self) -> bool:
        return self.cells[0].startswith("# ")


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as stream:
            head = stream.read(_HEAD_BYTES)
            if b"\0" in head:  # What is no text is refused unread.
                text_of(head, path)
            if path.stat().st_size > _LARGEST_TEXT_BYTES:
                raise DataError(f"{path} is larger than 1 GB. Split it into several files.")
            return text_of(head + stream.read(), path)
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}. Check the path.") from error


def text_of(content: bytes, path: Path | str) -> str:
    if content.startswith(_WORKBOOK_SIGNATURES):
        raise DataError(
            f"{path} is a workbook or an archive, not text. "
            "Save the sheet as CSV, or unpack the archive, and give that."
        )
    return _CODE_FENCE.sub("", decode_text(content, path, DataError))


def parse_rows(text: str, path: Path | str, delimiter: str | None = None) -> Iterator[Row]:
    """The rows of a table that are not empty, whichever delimiter it uses."""
    if declared := DELIMITER_LINE.match(text):
        text, delimiter = text[declared.end() :], delimiter or declared[1].strip('"')
    # csv takes the rest of the file as one cell when a quote is never closed. An extra empty
    # line shows that up, since it then lands in that cell.
    lines = chain(_lines(text), ["\n"])
    last_line = text.count("\n") + (not text.endswith("\n")) + 1
    reader = csv.reader(lines, delimiter=delimiter or _guess_delimiter(text), skipinitialspace=True)
    line = 1
    try:
        for cells in reader:
            if cells and reader.line_num == last_line:
                raise csv.Error("a quotation mark is never closed")
            if trimmed := _trim(cells):
                yield Row(line, trimmed)
            line = reader.line_num + 1
    except csv.Error as error:
        raise DataError(
            f"{path}, line {line}: {error}. Check the quotation marks on this line."
        ) from error


def header_key(cell: str) -> str:
    """A column's title without case, spaces or punctuation."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKC", cell).casefold()))


def find_column(header: Sequence[str], titles: Iterable[str]) -> int | None:
    """The column with the earliest of `titles`, which are written as `header_key` gives them."""
    keys = [header_key(cell) for cell in header]
    return next((keys.index(title) for title in titles if title in keys), None)


def is_numbered_header(cells: Sequence[str]) -> bool:
    """pandas heads columns that have no names 0, 1, …, after an empty title for its index."""
    titles = list(cells[0 if cells[0] else 1 :])
    return len(cells) > 1 and titles == list(map(str, range(len(titles))))


def whole_number(text: str) -> int | None:
    """The value of "3", "03", "3.0" or, as numpy.savetxt writes it, "3.00e+00"."""
    text = text.replace("\N{MINUS SIGN}", "-")
    if not _NUMBER.fullmatch(text):
        return None
    number = Decimal(text.replace(",", "."))
    return int(number) if number == int(number) else None


def _lines(text: str) -> Iterator[str]:
    # StringIO would hold a second copy of the text at four bytes a character.
    return (match[0] for match in re.finditer(r"[^\n]*\n|[^\n]+", text))


def _guess_delimiter(text: str) -> str:
    """The delimiter that splits the most lines into one and the same number of cells."""
    sample = "".join(islice(filter(str.strip, _lines(text)), _SAMPLE_LINES))

    def agreement(delimiter: str) -> int:
        reader = csv.reader(io.StringIO(sample), delimiter=delimiter, skipinitialspace=True)
        try:
            widths = Counter(len(cells) for cells in reader if len(cells) > 1)
        except csv.Error:
            return 0
        return max(widths.values(), default=0)

    best = max(_DELIMITERS, key=agreement)
    # A comma in the odd line of a plain list belongs to that line.
    return best if agreement(best) > sample.count("\n") / 5 else "\t"


def _trim(cells: list[str]) -> list[str]:
    trimmed = [cell.strip().strip("\u200b") for cell in cells]
    while trimmed and not trimmed[-1]:
        trimmed.pop()
    return trimmed
