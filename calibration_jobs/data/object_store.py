"""A folder of images, or a table that lists them, in S3 or Google Cloud Storage."""

import os
import posixpath
import re
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache

from ...models.base.errors import DataError, ImageError, SettingsError
from ...models.io.files import has_image_suffix
from ...models.io.stores import READS_AT_ONCE, Store, StoreError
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
# pathlib turns s3:// into s3:/.
_SCHEME = re.compile(r"(s3|gs):/+")
_OPENING = threading.Lock()  # or each thread would make a client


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
    scheme, _, bucket, *folders = posixpath.dirname(url).split("/")
    # A request for each folder, where one for each file would take hours.
    listing = cache(lambda folder: frozenset(_list_files(folder, depth=1)))

    def resolve(written: str) -> tuple[str, bool]:
        key = posixpath.normpath(posixpath.join("/", *folders, written.replace("\\", "/")))
        file = (
            store_url(written) if is_in_store(written) else f"{scheme}//{bucket}/{key.lstrip('/')}"
        )
        folder, name = posixpath.split(file)
        return file, "//" in folder and name in listing(folder)

    return listed_dataset(ImageTable(url, text_of(content, url), resolve))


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
