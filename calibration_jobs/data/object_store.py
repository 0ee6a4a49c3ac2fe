"""A folder of images, or a table that lists them, in an object store."""

import hashlib
import posixpath
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache

from ...models.base.errors import DataError, ImageError
from ...models.io.files import has_image_suffix
from ...models.io.stores import READS_AT_ONCE, Store, StoredObject, StoreError, url_of
from .dataset import Item
from .files import (
    MAX_FILE_BYTES,
    FileDataset,
    folder_dataset,
    is_system_file,
    missing_image,
    oversized_image,
)
from .image_tables import ImageTable, listed_dataset
from .tables import text_of

_TABLE_SUFFIXES = (".csv", ".tsv", ".txt")
_OPENING = threading.Lock()  # or each thread would make a client


class ObjectStoreDataset(FileDataset):
    """Its `files` are URLs."""

    @property
    def fingerprint(self) -> str:  # pyright: ignore[reportIncompatibleVariableOverride]
        objects = zip(self.files, map(_finder(), self.files), strict=True)
        return hashlib.sha256(ascii(list(objects)).encode()).hexdigest()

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
    scheme, _, bucket, *folders = posixpath.dirname(url).split("/")
    find = _finder()

    def resolve(written: str) -> tuple[str, bool]:
        key = posixpath.normpath(posixpath.join("/", *folders, written.replace("\\", "/")))
        folder, name = posixpath.split(written)
        whole = url_of(folder)
        file = f"{whole}/{name}" if whole else f"{scheme}//{bucket}/{key.lstrip('/')}"
        return file, find(file) is not None

    return listed_dataset(ImageTable(url, text_of(content, url), resolve))


def _finder() -> Callable[[str], StoredObject | None]:
    """It makes a request for each folder, where one for each file would take hours."""
    listing = cache(lambda folder: _list_files(folder, depth=1))
    return lambda url: listing(posixpath.dirname(url)).get(posixpath.basename(url))


def _list_files(url: str, depth: int | None = None) -> dict[str, StoredObject]:
    """The files below the folder `url`, by name; empty if there is no such folder."""
    with _opened(url) as (store, key):
        return store.objects(key, depth)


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
