"""The server's export: a flat folder or archive of images, with tables and notes at its top."""

import hashlib
import posixpath
from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path
from typing import IO
from zipfile import ZipFile

from ...models.io.writers import csv_cell
from .archives import ArchiveDataset
from .dataset import Dataset, Item
from .image_tables import ImageTable, listed_dataset
from .load import open_dataset
from .numbered import NumberedDataset
from .tables import parse_rows, read_text, text_of

_LABELS, _DETAILS = "labels.csv", "details.csv"


class DownloadedExport(ArchiveDataset):
    """In an open file, which needs no name, so that not even a kill leaves the images behind."""

    def __init__(self, file: IO[bytes], origin: str) -> None:
        self._zip, self.path, self.top = ZipFile(file), origin, ""
        self.names = sorted(set(self._zip.namelist()) - {_LABELS, _DETAILS})
        with_export_labels(self)

    @property
    def fingerprint(self) -> str:
        """The names are ids, and a stored image never changes."""
        return hashlib.sha256(ascii(self.names).encode()).hexdigest()

    def item(self, index: int) -> Item:
        return self._zip.read(self.names[index])

    def read_at_top(self, name: str) -> bytes | None:
        return self._zip.read(name) if name in self._zip.namelist() else None


def has_export_table(dataset: Dataset) -> bool:
    return text_at_top(dataset, _LABELS) is not None


def with_export_labels(dataset: Dataset) -> Dataset:
    """Any DATA. An export gets the labels of its table, which `open_dataset` passes over."""
    if dataset.labels is not None and not dataset.label_fault:
        return dataset
    if not isinstance(dataset, ArchiveDataset):
        table = Path(dataset.path) / _LABELS
        return open_dataset(table) if table.is_file() else dataset
    if (text := text_at_top(dataset, _LABELS)) is not None:
        _label_archive(dataset, text)
    return dataset


def export_details(dataset: Dataset) -> dict[str, dict[str, str]]:
    """The rows of an export's details.csv, by the name of the image. Other data has none."""
    rows = parse_rows(text_at_top(dataset, _DETAILS) or "", f"{dataset.path}, {_DETAILS}")
    header, *body = [row.cells for row in rows] or [[]]
    if not {"path", "source"} <= set(header):
        return {}

    def as_written(cell: str) -> str:
        return cell[1:] if cell.startswith("'") and csv_cell(cell[1:]) == cell else cell

    table = (dict(zip_longest(header, map(as_written, row), fillvalue="")) for row in body)
    return {row["path"]: row for row in table}


def text_at_top(dataset: Dataset, name: str) -> str | None:
    """The file `name` at the top of a folder or archive, or beside an export's table."""
    if isinstance(dataset, ArchiveDataset):
        content = dataset.read_at_top(name)
        return None if content is None else text_of(content, f"{dataset.path}, {name}")
    if isinstance(dataset, NumberedDataset):  # arrays, which lie in no folder
        return None
    path = Path(dataset.path)
    # Any other table may list a choice of the images, of which the export's notes say nothing.
    file = (path.parent if path.name == _LABELS else path) / name
    return read_text(file) if file.is_file() else None


def _label_archive(archive: ArchiveDataset, text: str) -> None:
    resolver = _ArchiveResolver(archive.top, archive.names)
    listed = listed_dataset(ImageTable(f"{archive.path}, {_LABELS}", text, resolver))

    def in_archive_order(cells: Sequence[str | None]) -> list[str | None]:
        return list(map(dict(zip(listed.files, cells, strict=True)).get, archive.names))

    archive.labels, archive.label_fault = listed.labels and in_archive_order(listed.labels), None
    archive.groups = listed.groups and [group or "" for group in in_archive_order(listed.groups)]
    lines = dict(zip(listed.files, listed.lines or (), strict=True))
    archive.lines = [lines.get(name, 0) for name in archive.names]
    tables = {archive.top + _LABELS, archive.top + _DETAILS}
    archive.ignored = [name for name in archive.ignored if name not in tables]


class _ArchiveResolver:
    """Turns the paths in a table into the names of an archive's images."""

    def __init__(self, top: str, names: Sequence[str]) -> None:
        self._top, self._names = top, set(names)

    def literal(self, written: str) -> str:
        return posixpath.normpath(self._top + written.replace("\\", "/"))

    def find(self, written: str) -> str | None:
        name = self.literal(written)
        return name if name in self._names else None
