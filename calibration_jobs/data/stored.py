"""A folder of images or a CSV file in an object store."""

import posixpath
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import fields
from functools import cache

from ...models.base.errors import DataError, ImageError, ImageTooLargeError
from . import stores
from .dataset import Item
from .files import FileDataset, has_image_suffix
from .folders import folder_dataset, is_clutter
from .image_tables import ImageTable
from .listings import listed_dataset
from .tables import text_of

_LARGEST_BYTES = 1 << 30
# A request takes far longer than an image does in the network.
_READS_AT_ONCE = 16
_TABLE_SUFFIXES = (".csv", ".tsv", ".txt")


class StoredDataset(FileDataset):
    """Its `files` are URLs."""

    def items(self, start: int = 0) -> Iterator[Item]:
        return self.items_at(range(start, len(self)))

    def items_at(self, indices: Sequence[int]) -> Iterator[Item]:
        with ThreadPoolExecutor(_READS_AT_ONCE, "fetch") as pool:
            ahead: deque[Future[Item]] = deque()
            for index in indices:
                ahead.append(pool.submit(self.item, index))
                if len(ahead) > _READS_AT_ONCE:
                    yield ahead.popleft().result()
            yield from (read.result() for read in ahead)

    def item(self, index: int) -> Item:
        url = self.files[index]
        content = stores.read_file(url, _LARGEST_BYTES)
        if content is None:
            return ImageError(f"There is no file at {url}. Restore it or mend the path.")
        if isinstance(content, int):
            return ImageTooLargeError(
                f"This file of {content >> 20} MB is too large. Reduce the image."
            )
        return content


def open_stored(url: str) -> StoredDataset:
    if not stores.is_file(url):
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
    return StoredDataset(*(getattr(found, field.name) for field in fields(found)))


def _open_folder(url: str) -> FileDataset:
    listed = sorted(stores.list_files(url, recursive=True))
    if not listed:
        raise DataError(f"There is nothing at {url}. Check the bucket and the folder's name.")
    kept = [name for name in listed if not is_clutter(name)]
    names = [name for name in kept if has_image_suffix(name)]
    ignored = [name for name in kept if not has_image_suffix(name)]
    return folder_dataset(url, names, [f"{url}/{name}" for name in names], ignored)


def _open_table(url: str) -> FileDataset:
    content = stores.read_file(url, _LARGEST_BYTES)
    if not isinstance(content, bytes):
        raise DataError(f"{url} is larger than 1 GB. Split it into several files.")
    finder = _StoreFinder(posixpath.dirname(url))
    return listed_dataset(ImageTable(url, text_of(content, url), finder))


class _StoreFinder:
    """Finds a table's files with a request for each folder, where one a file would take hours."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._listing = cache(lambda url: frozenset(stores.list_files(url, recursive=False)))

    def literal(self, written: str) -> str:
        if stores.is_in_store(written):
            return stores.store_url(written)
        scheme, _, bucket, *folders = self._folder.split("/")
        key = posixpath.normpath(posixpath.join("/", *folders, written.replace("\\", "/")))
        return f"{scheme}//{bucket}/{key.lstrip('/')}"

    def find(self, written: str) -> str | None:
        url = self.literal(written)
        folder, name = posixpath.split(url)
        return url if "//" in folder and name in self._listing(folder) else None
