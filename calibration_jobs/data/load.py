"""Open DATA with the reader for its format.

A server's export is a flat folder or archive of images, with its tables and notes at the top.
"""

import os
import posixpath
import re
from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path, PurePath
from typing import IO, Any, Protocol
from zipfile import ZipFile

import numpy as np

from ...models.base.backbone import Bools
from ...models.base.errors import DataError, SettingsError
from ...models.io.files import expanded, has_image_suffix
from ...models.io.stores import url_of
from ...models.io.writers import csv_cell
from ..base.options import PathLike
from .dataset import Dataset, Item, NumberedDataset
from .files import ArchiveDataset, FileDataset, open_folder, printable, starts_like_image
from .image_tables import ImageTable, listed_dataset
from .in_memory import MemoryDataset
from .npz import NpzDataset
from .object_store import open_object_store
from .tables import parse_rows, read_text, text_of

_FORMS = "a folder of images, an image, a CSV file, an .npz file, or a zip or tar archive"
_LABELS, _DETAILS = "labels.csv", "details.csv"
_ARCHIVE_SUFFIX = re.compile(r"\.(zip|tar|t?(gz|bz2|xz)|zst|7z|rar)")
_OTHER_DATA_SUFFIX = re.compile(r"\.(npy|pth?|pkl|h5|hdf5|parquet|jsonl?)")


class Indexable(Protocol):
    """A torch or Hugging Face data set, `(images, labels)`, or images alone."""

    def __getitem__(self, index: Any, /) -> Any: ...


Data = PathLike | Indexable | Dataset


def open_data(
    data: Data, argument: str, *, labels: bool = True, export: bool = False, ray: bool = False
) -> Dataset:
    """`labels` is whether the job uses any, and `export` whether those of an export too."""
    if isinstance(data, Dataset):
        return data
    if isinstance(data, str | os.PathLike):
        dataset = open_dataset(Path(data), stores=ray)
        return with_export_labels(dataset) if export else dataset
    if ray:
        raise SettingsError(
            f"With ray=, the workers read the images themselves, and {argument} is in this "
            "program's memory. Give a path that every node can read, or leave ray= out."
        )
    dataset = MemoryDataset(data, argument)
    if labels:
        dataset.read_labels()
    return dataset


def open_dataset(path: str | Path, *, stores: bool = False) -> Dataset:
    """List the images, and decode none yet. `stores` is for work on a Ray cluster."""
    if url := url_of(path):
        if not stores:
            raise DataError(
                f"{url} is in an object store, which only `fit` and `score` read, with --ray. "
                "Give that option, or copy the data to this machine."
            )
        return open_object_store(url)
    path = expanded(path)
    try:
        path.stat()
    except OSError as error:
        raise DataError(f"Cannot open {path}: {error.strerror}. Give {_FORMS}.") from error
    if path.is_dir():
        return open_folder(path)
    suffix = path.suffix.lower()
    if suffix == ".npz":
        return NpzDataset(path)
    if has_image_suffix(path.name) or starts_like_image(str(path)):
        return FileDataset(path, [printable(path.name)], [str(path.resolve())])
    if _ARCHIVE_SUFFIX.fullmatch(suffix):
        if stores:
            raise DataError(f"{path} is an archive, which --ray does not read. Unpack it first.")
        return ArchiveDataset(path)
    if _OTHER_DATA_SUFFIX.fullmatch(suffix):
        raise DataError(f"{path}: data is not read from {suffix} files. Give {_FORMS}.")
    return listed_dataset(ImageTable.read(path))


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


def has_export_table(dataset: Dataset) -> bool:
    return text_at_top(dataset, _LABELS) is not None


class ExportDetails:
    """The columns of an export's details.csv, with a row for each image. Other data has none."""

    def __init__(self, dataset: Dataset) -> None:
        table, self._size = _details_by_name(dataset), len(dataset)
        self._rows = [table.get(PurePath(name).name, {}) for name in dataset.names] if table else []
        first = next(iter(table.values()), {})
        self.is_export, self.model = bool(table), first.get("model")
        self.marks_sample = "random_sample" in first  # Earlier releases had only sample.json.
        self.sources = self._column("source")

    def marked(self, column: str) -> Bools:
        return np.strings.lower(self._column(column)) == "true"

    def _column(self, title: str) -> np.ndarray:
        return np.array([row.get(title, "") for row in self._rows] or [""] * self._size, str)


def _details_by_name(dataset: Dataset) -> dict[str, dict[str, str]]:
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


class DownloadedExport(ArchiveDataset):
    """In an open file, which needs no name, so that not even a kill leaves the images behind."""

    def __init__(self, file: IO[bytes], origin: str) -> None:
        self._zip, self.path, self.top = ZipFile(file), origin, ""
        self.names = sorted(set(self._zip.namelist()) - {_LABELS, _DETAILS})
        self._identity = ascii(self.names)  # They are ids, and a stored image never changes.
        with_export_labels(self)

    def item(self, index: int) -> Item:
        return self._zip.read(self.names[index])

    def read_at_top(self, name: str) -> bytes | None:
        return self._zip.read(name) if name in self._zip.namelist() else None


def _label_archive(archive: ArchiveDataset, text: str) -> None:
    names = set(archive.names)

    def resolve(written: str) -> tuple[str, bool]:
        name = posixpath.normpath(archive.top + written.replace("\\", "/"))
        return name, name in names

    listed = listed_dataset(ImageTable(f"{archive.path}, {_LABELS}", text, resolve))

    def in_archive_order(cells: Sequence[Any], absent: object) -> list[Any]:
        by_name = dict(zip(listed.files, cells, strict=True))
        return [by_name.get(name, absent) for name in archive.names]

    archive.label_fault = None
    archive.labels = listed.labels and in_archive_order(listed.labels, None)
    archive.groups = listed.groups and in_archive_order(listed.groups, "")
    archive.lines = in_archive_order(listed.lines or (), 0)
    tables = {archive.top + _LABELS, archive.top + _DETAILS}
    archive.ignored = [name for name in archive.ignored if name not in tables]
