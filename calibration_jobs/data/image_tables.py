"""CSV files that list an image a row: finding the header and the path, label and group columns.

Finding the files that a table names, also when it was written on Windows.
"""

import logging
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Protocol, Self

from ...models.base.errors import DataError
from ...models.io.files import has_image_suffix
from .files import FileDataset, file_status
from .tables import (
    GAP_WORDS,
    Row,
    find_column,
    header_key,
    is_numbered_header,
    parse_rows,
    read_text,
    whole_number,
)

_WINDOWS_ROOT = re.compile(r"[A-Za-z]:/|//")


class PathResolver(Protocol):
    def literal(self, written: str) -> str: ...

    def find(self, written: str) -> str | None: ...


class LocalPathResolver:
    """Turns the paths in a table into paths on this machine."""

    def __init__(self, folder: Path) -> None:
        self._folder = str(folder.resolve())
        self._listings: dict[Path, dict[str, list[str]]] = {}
        # The part of the Windows paths that stands for the table's folder, once it is known.
        self._windows_prefix: str | None = None

    def literal(self, written: str) -> str:
        """The path as it is written, whether or not a file is there."""
        return written if Path(written).is_absolute() else f"{self._folder}/{written}"

    def find(self, written: str) -> str | None:
        file = written if written.startswith("/") else f"{self._folder}/{written}"
        if file_status(file):
            return file
        slashed = written.replace("\\", "/")
        if _WINDOWS_ROOT.match(slashed):
            return written if file_status(written) else self._find_moved(slashed)
        return self._find_in_any_case(slashed)

    def _find_moved(self, path: str) -> str | None:
        """C:/data/cats/1.jpg, after its data folder was copied here along with the table."""
        if self._windows_prefix is not None:
            # One prefix for all rows, or a missing cats/1.jpg could turn into another 1.jpg.
            inside = path.lower().startswith(self._windows_prefix.lower())
            return self._find_in_any_case(path[len(self._windows_prefix) :]) if inside else None
        for slash in re.finditer("/+", path):
            if file := self._find_in_any_case(path[slash.end() :]):
                self._windows_prefix = path[: slash.end()]
                return file
        return None

    def _find_in_any_case(self, path: str) -> str | None:
        """Windows and macOS ignore letter case, and macOS stores accents as separate marks."""
        if file_status(file := self.literal(path)):
            return file
        found = Path("/" if path.startswith("/") else self._folder)
        for part in filter(None, path.split("/")):
            matches = self._listing(found).get(_caseless(part), [])
            found /= matches[0] if len(matches) == 1 else part
        return str(found) if file_status(str(found)) else None

    def _listing(self, folder: Path) -> dict[str, list[str]]:
        if folder not in self._listings:
            listing: dict[str, list[str]] = {}
            try:
                for entry in folder.iterdir():
                    listing.setdefault(_caseless(entry.name), []).append(entry.name)
            except (OSError, ValueError):
                pass
            self._listings[folder] = listing
        return self._listings[folder]


def _caseless(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


PATH_TITLES = (
    *("path", "filepath", "imagepath", "imgpath", "relativepath", "fullpath", "paths"),
    *("file", "filename", "fname", "imagefile", "imagefilename", "files", "filenames"),
    *("image", "img", "imagename", "imgname", "images", "photo", "picture", "input", "imageid"),
)
LABEL_TITLES = (
    *("label", "class", "classname", "labelname", "classlabel", "truelabel", "trueclass"),
    *("groundtruth", "gt", "category", "categoryname", "target", "labels", "classes", "wnid"),
    *("synset", "classindex", "classidx", "classid", "labelindex", "labelidx", "labelid"),
    *("categoryid", "y", "species", "breed", "diagnosis"),
)
_NO_VALUE = {"", *GAP_WORDS}
_SAMPLE_ROWS = 100
logger = logging.getLogger(__name__)

_GROUP_TITLES = (
    *("group", "groupid", "groups", "patient", "patientid", "subject", "subjectid"),
    *("lot", "lotid", "lotnumber", "case", "caseid", "study", "studyid"),
)


class ImageTable:
    """A table's layout, judged from its first rows, and one pass over all of them."""

    def __init__(self, path: Path | str, text: str, resolver: PathResolver) -> None:
        self.path = path
        self._resolver = resolver
        self._rest = parse_rows(text, path)
        first = list(islice(self._rest, _SAMPLE_ROWS))
        # Paths and labels may hold spaces, so spaces divide cells only if that finds more files.
        if (found := self._count_files(first)) < len(first):
            with suppress(DataError):
                spaced = _spaced_rows(text, path)
                if self._count_files(others := list(islice(spaced, _SAMPLE_ROWS))) > found:
                    self._rest, first = spaced, others
        self.header, self.sample = self._split_off_header(first)
        if not self.sample:
            raise DataError(f"{path} lists no images. Write one row of path and label for each.")
        width = len(self.header or ()) or max(len(row.cells) for row in self.sample)
        self.path_column = max(range(width), key=self._path_column_score)
        self.other_columns = [
            column
            for column in range(width)
            if column != self.path_column and self._is_in_use(column)
        ]

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls(path, read_text(path), LocalPathResolver(path.parent))

    def column(self, titles: Iterable[str]) -> int | None:
        """The column, other than that of the paths, with the earliest of `titles`."""
        header = list(self.header or ())
        if header:
            header[self.path_column] = ""
        column = find_column(header, titles)
        if column is not None:
            key = header_key(header[column])
            if [header_key(title) for title in header].count(key) > 1:
                raise DataError(
                    f"{self.path} has several columns headed {header[column]!r}. Keep one of them."
                )
        return column

    def rows(self) -> Iterator[Row]:
        for row in chain(self.sample, self._rest):
            # Joined files repeat the header.
            if row.cells == self.header or self._is_comment_or_total(row):
                continue
            if self.header and len(row.cells) > len(self.header):
                raise DataError(
                    f"{self.path}, line {row.line}: {row.cells[-1]!r} lies beyond the header's "
                    f"{len(self.header)} column(s). Give every column a title, and put quotation "
                    "marks around values that hold the delimiter."
                )
            if not row.cell(self.path_column):
                raise DataError(
                    f"{self.path}, line {row.line}: the row of {row.cells[-1]!r} has no path. "
                    "Fill it in, or delete the row."
                )
            yield row

    def dataset(
        self, rows: Iterable[Row], label_column: int | None, group_column: int | None = None
    ) -> FileDataset:
        names, files, lines, labels, groups = [], [], [], [], []
        known_labels: dict[str, str | None] = {"": None}  # Only the classes tell what NA is.
        any_found = False
        for row in rows:
            written = row.cell(self.path_column)
            file = self._resolver.find(written)
            any_found = any_found or file is not None
            names.append(written.replace("\\", "/"))
            files.append(file or self._resolver.literal(written))
            lines.append(row.line)
            if label_column is not None:
                label = row.cell(label_column)
                if label not in known_labels:
                    known_labels[label] = _without_decimals(label)
                labels.append(known_labels[label])
            if group_column is not None:
                group = row.cell(group_column)
                # Images of no known group have nothing in common, so each is its own.
                groups.append(names[-1] if group in _NO_VALUE else _without_decimals(group))
        if not any_found:
            first = (
                f" Line {lines[0]} has {names[0]!r}, and there is no {files[0]}." if names else ""
            )
            raise DataError(
                f"None of the {len(names)} paths in {self.path} leads to a file.{first} Write "
                "paths that are absolute or relative to the table's folder, in a column headed "
                "'path'."
            )
        return FileDataset(
            self.path, names, files, labels if any(labels) else None, groups or None, lines=lines
        )

    def _split_off_header(self, rows: list[Row]) -> tuple[list[str] | None, list[Row]]:
        """The header, if there is one, and the rows below it. Titles above it are dropped."""
        first = next((at for at, row in enumerate(rows) if self._names_an_image(row)), len(rows))
        for titles in (PATH_TITLES, LABEL_TITLES):
            for at in reversed(range(first)):
                if find_column(rows[at].cells, titles) is not None:
                    return rows[at].cells, rows[at + 1 :]
        if first == len(rows):
            return None, rows
        if first and len(rows[first - 1].cells) >= max(len(rows[first].cells), 2):
            return rows[first - 1].cells, rows[first:]
        return None, rows[first:]

    def _count_files(self, rows: list[Row]) -> int:
        return sum(any(map(self._is_file, row.cells)) for row in rows)

    def _names_an_image(self, row: Row) -> bool:
        return any(has_image_suffix(cell) or self._is_file(cell) for cell in row.cells)

    def _is_comment_or_total(self, row: Row) -> bool:
        is_total = row.cells[0].lower() in ("total", "total:", "sum")
        return (row.is_comment or is_total) and not self._names_an_image(row)

    def _is_file(self, cell: str) -> bool:
        return bool(cell) and self._resolver.find(cell) is not None

    def _is_in_use(self, column: int) -> bool:
        if self.header:
            return bool(self.header[column])  # pandas leaves its row numbers untitled.
        return any(row.cell(column) for row in self.sample)

    def _path_column_score(self, column: int) -> tuple[bool, bool, bool, int]:
        cells = [row.cell(column) for row in self.sample]
        titled = column == find_column(self.header or (), PATH_TITLES)
        return any(map(self._is_file, cells)), titled, any(map(has_image_suffix, cells)), -column


def _spaced_rows(text: str, path: Path | str) -> Iterator[Row]:
    """`path label`, as Caffe lists images. The path ends with its suffix, or at the first space."""
    has_more_columns = False
    for line, words in parse_rows(text, path, " "):
        end = next((at for at, word in enumerate(words, 1) if has_image_suffix(word)), 0)
        if not end and find_column(words[:1], PATH_TITLES) is not None:
            has_more_columns = len(words) > 2
        if words[0] == "#":
            continue
        rest = words[end or 1 :]
        if not has_more_columns and not all(map(_is_number, rest)):
            rest = [" ".join(rest)]
        yield Row(line, [" ".join(words[: end or 1]), *rest])


def _is_number(cell: str) -> bool:
    try:
        float(cell.replace(",", ".").replace("\u2212", "-"))
    except ValueError:
        return False
    return True


def holds_numbers(rows: Sequence[Row], column: int) -> bool:
    return all(_is_number(row.cell(column)) for row in rows if row.cell(column) not in _NO_VALUE)


def _without_decimals(text: str) -> str:
    """pandas writes 3 as "3.0" once a column has a gap. Leading zeros are the user's own."""
    number = None if text.isdecimal() else whole_number(text)
    return text if number is None else str(number)


def listed_dataset(table: ImageTable) -> FileDataset:
    if table.header is None or is_numbered_header(table.header):
        label, group = _columns_by_position(table)
    else:
        label, group = _columns_by_title(table, table.header)
    return table.dataset(table.rows(), label, group)


def _columns_by_position(table: ImageTable) -> tuple[int | None, int | None]:
    others = table.other_columns
    if len(others) > 2 or (len(others) == 2 and others[0] < table.path_column):
        raise DataError(
            f"{table.path} has {len(others) + 1} columns and no header, so it is unclear which "
            "holds the labels. Add a header line with 'path', 'label' and, if wanted, 'group'."
        )
    label, group, *_ = *others, None, None
    return label, group


def _columns_by_title(table: ImageTable, header: list[str]) -> tuple[int | None, int | None]:
    label, group = table.column(LABEL_TITLES), table.column(_GROUP_TITLES)
    unknown = [column for column in table.other_columns if column != group]
    if label is None and unknown:
        # Two columns with titles in another language are read as if they had none.
        if len(header) == 2 and find_column(header, PATH_TITLES) is None:
            return unknown[0], group
        logger.warning(
            "%s is read as unlabelled. If one of its columns (%s) holds labels, head it 'label'.",
            table.path,
            ", ".join(header[column] for column in unknown[:8]),
        )
    return label, group
