"""Tables that list an image a row: their header, and their path, label and group columns."""

import os
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import chain, islice
from pathlib import Path
from typing import Self

from ...models.base.errors import DataError
from ...models.io.files import has_image_suffix
from ..base.progress import log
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

_PATH_TITLES = (
    *("path", "filepath", "imagepath", "imgpath", "relativepath", "fullpath", "paths"),
    *("file", "filename", "fname", "imagefile", "imagefilename", "files", "filenames"),
    *("image", "img", "imagename", "imgname", "images", "photo", "picture", "input", "imageid"),
)
LABEL_TITLES = (
    *("label", "class", "classname", "labelname", "classlabel", "truelabel", "trueclass"),
    *("groundtruth", "gt", "category", "categoryname", "target", "labels", "classes", "wnid"),
    *("synset", "classindex", "classidx", "classid", "labelindex", "labelidx", "labelid"),
    "categoryid",
)
_NO_VALUE = {"", *GAP_WORDS}
_SAMPLE_ROWS = 100
_GROUP_TITLES = (
    *("group", "groupid", "groups", "patient", "patientid", "subject", "subjectid"),
    *("lot", "lotid", "lotnumber", "case", "caseid", "study", "studyid"),
)
# From a path as a table writes it to the file that it stands for, and whether that exists.
Resolver = Callable[[str], tuple[str, bool]]


class ImageTable:
    """A table's layout, judged from its first rows, and one pass over all of them."""

    def __init__(self, path: Path | str, text: str, resolve: Resolver) -> None:
        self.path, self._resolve = path, resolve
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
        images = (at for at, cell in enumerate(self.sample[0].cells) if self._is_image(cell))
        titled = find_column(self.header, _PATH_TITLES)
        self.path_column = next(images, 0) if titled is None else titled
        # pandas leaves its row numbers untitled.
        rows = [self.header] if self.header else [row.cells for row in self.sample]
        in_use = {at for cells in rows for at, cell in enumerate(cells) if cell}
        self.other_columns = sorted(in_use - {self.path_column})

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls(path, read_text(path), _local_resolver(path.parent.resolve()))

    def column(self, titles: Iterable[str]) -> int | None:
        """The column, other than that of the paths, with the earliest of `titles`."""
        header = ["" if at == self.path_column else title for at, title in enumerate(self.header)]
        column = find_column(header, titles)
        keys = list(map(header_key, header))
        if column is not None and keys.count(keys[column]) > 1:
            raise DataError(
                f"{self.path} has several columns headed {header[column]!r}. Keep one of them."
            )
        return column

    def rows(self) -> Iterator[Row]:
        width = max([self.path_column, *self.other_columns]) + 1
        for row in chain(self.sample, self._rest):
            is_remark = row.is_comment or row.cells[0].lower() in ("total", "total:", "sum")
            # Joined files repeat the header.
            if row.cells == self.header or (is_remark and not any(map(self._is_image, row.cells))):
                continue
            if len(row.cells) > width:
                raise DataError(
                    f"{self.path}, line {row.line}: {row.cells[-1]!r} lies beyond the {width} "
                    "column(s) at the top. Give every column a title, and put quotation marks "
                    "around values that hold the delimiter."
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
        as_label = cache(_without_decimals)  # A million rows then share a few strings.
        any_found = False
        for row in rows:
            written = row.cell(self.path_column)
            file, exists = self._resolve(written)
            any_found = any_found or exists
            names.append(written.replace("\\", "/"))
            files.append(file)
            lines.append(row.line)
            if label_column is not None:  # Only the classes tell what NA is.
                labels.append(as_label(row.cell(label_column)) or None)
            if group_column is not None:
                group = row.cell(group_column)
                # Images of no known group have nothing in common, so each is its own.
                groups.append(names[-1] if group in _NO_VALUE else _without_decimals(group))
        if not any_found:
            first = names and f" Line {lines[0]} has {names[0]!r}, and there is no {files[0]}."
            raise DataError(
                f"None of the {len(names)} paths in {self.path} leads to a file.{first or ''} "
                "Write paths that are absolute or relative to the table's folder, in a column "
                "headed 'path'."
            )
        return FileDataset(
            self.path, names, files, labels if any(labels) else None, groups or None, lines=lines
        )

    def _split_off_header(self, rows: list[Row]) -> tuple[list[str], list[Row]]:
        """The header, which may be empty, and the rows below it. Titles above it are dropped."""
        images = (at for at, row in enumerate(rows) if any(map(self._is_image, row.cells)))
        first = next(images, len(rows))
        for titles in (_PATH_TITLES, LABEL_TITLES):
            for at in reversed(range(first)):
                if find_column(rows[at].cells, titles) is not None:
                    return rows[at].cells, rows[at + 1 :]
        if first in (0, len(rows)):
            return [], rows
        above = rows[first - 1]
        if is_numbered_header(above.cells):
            return above.cells, rows[first:]
        if len(above.cells) >= max(len(rows[first].cells), 2) and not above.is_comment:
            raise DataError(
                f"{self.path}, line {above.line}: this row names no image. If it is the header, "
                "head the columns 'path', 'label' and, if wanted, 'group'."
            )
        return [], rows[first:]

    def _count_files(self, rows: list[Row]) -> int:
        return sum(any(cell and self._resolve(cell)[1] for cell in row.cells) for row in rows)

    def _is_image(self, cell: str) -> bool:
        is_named_so = has_image_suffix(cell) and not cell.startswith("# ")
        return is_named_so or (bool(cell) and self._resolve(cell)[1])


def listed_dataset(table: ImageTable) -> FileDataset:
    """The table's images, with its labels and groups."""
    others = table.other_columns
    if table.header and not is_numbered_header(table.header):
        label, group = table.column(LABEL_TITLES), table.column(_GROUP_TITLES)
        if label is None and (unknown := [table.header[at] for at in others if at != group]):
            log.warning(
                "%s is read as unlabelled. If a column (%s) holds labels, head it 'label'.",
                *(table.path, ", ".join(unknown[:8])),
            )
    elif [at - table.path_column for at in others] not in ([], [-1], [1], [1, 2]):
        raise DataError(
            f"{table.path} has no header, and it is unclear which of its columns holds the "
            "labels. Add a header line with 'path', 'label' and, if wanted, 'group'."
        )
    else:
        label, group, *_ = *others, None, None
    return table.dataset(table.rows(), label, group)


def holds_numbers(rows: Sequence[Row], column: int) -> bool:
    return all(_is_number(row.cell(column)) for row in rows if row.cell(column) not in _NO_VALUE)


def _local_resolver(folder: Path) -> Resolver:
    """Windows and macOS ignore letter case, and macOS stores accents as separate marks."""

    @cache
    def listing(parent: Path) -> dict[str, str | None]:
        names: dict[str, str | None] = {}
        with suppress(OSError, ValueError):
            for entry in parent.iterdir():  # Two that differ only so stand for neither.
                key = _caseless(entry.name)
                names[key] = None if key in names else entry.name
        return names

    def resolve(written: str) -> tuple[str, bool]:
        literal = os.path.join(folder, written)  # noqa: PTH118 - Path is slow
        if file_status(literal):
            return literal, True
        found = folder
        for part in Path(written.replace("\\", "/")).parts:
            found /= listing(found).get(_caseless(part)) or part
        return (str(found), True) if file_status(str(found)) else (literal, False)

    return resolve


def _caseless(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _spaced_rows(text: str, path: Path | str) -> Iterator[Row]:
    """`path label`, as Caffe lists images. The path ends with its suffix, or at the first space."""
    has_more_columns = False
    for line, words in parse_rows(text, path, " "):
        end = next((at for at, word in enumerate(words, 1) if has_image_suffix(word)), 0)
        if not end and find_column(words[:1], _PATH_TITLES) is not None:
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


def _without_decimals(text: str) -> str:
    """pandas writes 3 as "3.0" once a column has a gap. Leading zeros are the user's own."""
    number = None if text.isdecimal() else whole_number(text)
    return text if number is None else str(number)
