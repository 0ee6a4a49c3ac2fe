"""Open DATA with the reader for its format.

A folder of images or a CSV file in S3 or Google Cloud Storage.

The server's export: a flat folder or archive of images, with tables and notes at its top.

The data that a Python function is given: a path, or data in memory.
"""

import hashlib
import os
import posixpath
import re
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from itertools import zip_longest
from pathlib import Path
from typing import IO, Any, Protocol
from zipfile import ZipFile

from ...models.base.errors import DataError, ImageError, SettingsError
from ...models.io.files import has_image_suffix
from ...models.io.stores import READS_AT_ONCE, Store, StoreError
from ...models.io.writers import csv_cell
from ..base.options import PathLike
from .dataset import Dataset, Item, NumberedDataset
from .files import (
    MAX_FILE_BYTES,
    ArchiveDataset,
    FileDataset,
    folder_dataset,
    is_system_file,
    missing_image,
    open_folder,
    oversized_image,
    printable,
    starts_like_image,
)
from .image_tables import ImageTable, listed_dataset
from .in_memory import open_in_memory
from .npz import NpzDataset
from .tables import parse_rows, read_text, text_of

_TABLE_SUFFIXES = (".csv", ".tsv", ".txt")
# pathlib turns s3:// into s3:/.
_SCHEME = re.compile(r"(s3|gs):/+")
_OPENING = threading.Lock()  # or each thread would make a client


class ObjectStoreDataset(FileDataset):
    """Its `files` are URLs."""

    def items_at(self, indices: Sequence[int]) -> Iterator[Item]:
        with ThreadPoolExecutor(READS_AT_ONCE, "fetch") as pool:
            ahead: deque[Future[Item]] = deque()
            for index in indices:
                ahead.append(pool.submit(self.item, index))
                if len(ahead) > READS_AT_ONCE:
                    yield ahead.popleft().result()
            yield from (read.result() for read in ahead)

    def sources(self, start: int = 0) -> Iterator[Item]:
        return self.items(start)

    def item(self, index: int) -> Item:
        return _read(self.files[index])


def open_object_store(url: str) -> ObjectStoreDataset:
    _store.cache_clear()  # A notebook's user may have mended the credentials.
    with _opened(url) as (store, key):
        is_file = key and store.size(key) is not None
    if not is_file:
        found = _open_folder(url)
    elif has_image_suffix(url):
        found = FileDataset(url, [posixpath.basename(url)], [url])
    elif url.lower().endswith(_TABLE_SUFFIXES):
        found = _open_table(url)
    else:
        raise DataError(
            f"{url}: an object store may hold a folder of images or a CSV file that lists them. "
            "Copy an .npz file to a disk that the workers share, and unpack an archive."
        )
    return ObjectStoreDataset(**vars(found))


def _open_folder(url: str) -> FileDataset:
    listed = sorted(_list_files(url))
    if not listed:
        raise DataError(f"There is nothing at {url}. Check the bucket and the folder's name.")
    kept = [name for name in listed if not is_system_file(name)]
    names = [name for name in kept if has_image_suffix(name)]
    ignored = [name for name in kept if not has_image_suffix(name)]
    return folder_dataset(url, names, [f"{url}/{name}" for name in names], ignored)


def _open_table(url: str) -> FileDataset:
    content = _read(url)
    if not isinstance(content, bytes):
        raise DataError(f"{url} is larger than 1 GB. Split it into several files.")
    resolver = _StorePathResolver(posixpath.dirname(url))
    return listed_dataset(ImageTable(url, text_of(content, url), resolver))


class _StorePathResolver:
    """Finds a table's files with a request for each folder, where one a file would take hours."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._listing = cache(lambda url: frozenset(_list_files(url, depth=1)))

    def literal(self, written: str) -> str:
        if is_in_store(written):
            return store_url(written)
        scheme, _, bucket, *folders = self._folder.split("/")
        key = posixpath.normpath(posixpath.join("/", *folders, written.replace("\\", "/")))
        return f"{scheme}//{bucket}/{key.lstrip('/')}"

    def find(self, written: str) -> str | None:
        url = self.literal(written)
        folder, name = posixpath.split(url)
        return url if "//" in folder and name in self._listing(folder) else None


def is_in_store(path: str | os.PathLike[str]) -> bool:
    return _SCHEME.match(os.fspath(path)) is not None


def store_url(path: str | os.PathLike[str]) -> str:
    url = _SCHEME.sub(r"\1://", os.fspath(path), count=1)
    bucket = url.split("/")[2]
    if not re.fullmatch(r"(anonymous@)?[\w.-]+", bucket):
        # The path is not repeated, since it may hold a password.
        raise DataError(
            "Write a path in an object store as s3://BUCKET/FOLDER or gs://BUCKET/FOLDER, and "
            "give credentials and the endpoint in the environment."
        )
    return url.rstrip("/")


def check_local(path: str | os.PathLike[str], option: str) -> None:
    if is_in_store(path):
        raise SettingsError(
            f"{option} must be a path on this machine: only bundles are written to an object "
            "store. Copy it with the store's own tool."
        )


def _list_files(url: str, depth: int | None = None) -> list[str]:
    """The names of the files below the folder `url`; empty if there is no such folder."""
    with _opened(url) as (store, key):
        return list(store.objects(key, depth))


def _read(url: str) -> bytes | ImageError:
    with _opened(url) as (store, key):
        if (data := store.read_small(key)) is not None:
            return data
        if (size := store.size(key)) is None:
            return missing_image(url)
        return oversized_image(size) if size > MAX_FILE_BYTES else b"".join(store.parts(key, size))


@contextmanager
def _opened(url: str) -> Iterator[tuple[Store, str]]:
    """A store that fails ends the job: skipping its images would hide an outage."""
    scheme, _, bucket, *key = url.split("/", 3)
    try:
        with _OPENING:
            store = _store(f"{scheme}//{bucket}")
        yield store, "".join(key)
    except StoreError as error:
        raise DataError(f"{error} Every Ray node needs credentials of its own.") from None


@cache
def _store(bucket: str) -> Store:
    return Store(bucket, long_job=True)


_FORMS = "a folder of images, an image, a CSV file, an .npz file, or a zip or tar archive"
_ARCHIVE_SUFFIXES = {
    ".zip",
    ".tar",
    ".gz",
    ".tgz",
    ".bz2",
    ".tbz2",
    ".xz",
    ".txz",
    ".zst",
    ".7z",
    ".rar",
}
_OTHER_DATA_SUFFIXES = {
    ".npy",
    ".pt",
    ".pth",
    ".pkl",
    ".h5",
    ".hdf5",
    ".parquet",
    ".json",
    ".jsonl",
}


def open_dataset(path: str | Path, *, stores: bool = False) -> Dataset:
    """List the images, and decode none yet. `stores` is for work on a Ray cluster."""
    if is_in_store(path):
        url = store_url(path)
        if not stores:
            raise DataError(
                f"{url} is in an object store, which only `fit` and `score` read, with --ray. "
                "Give that option, or copy the data to this machine."
            )
        return open_object_store(url)
    path = Path(path).expanduser()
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
    if suffix in _ARCHIVE_SUFFIXES:
        if stores:
            raise DataError(f"{path} is an archive, which --ray does not read. Unpack it first.")
        return ArchiveDataset(path)
    if suffix in _OTHER_DATA_SUFFIXES:
        raise DataError(f"{path}: data is not read from {suffix} files. Give {_FORMS}.")
    return listed_dataset(ImageTable.read(path))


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
    dataset = open_in_memory(data, argument)
    if labels:
        dataset.read_labels()
    return dataset
