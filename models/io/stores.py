"""A folder of bundles or of data in an object store, reached through fsspec."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import PurePath
from typing import Any, NamedTuple

from ..base.errors import BundleError, MissingExtraError, SettingsError, require

TIMEOUT_SECONDS = 15
_PART_BYTES = 2**22  # Read in parts, so that a slow line is not taken for an outage.
_SLOWEST_UPLOAD = 250_000  # bytes a second
# pathlib turns s3:// into s3:/.
_URL = re.compile(r"(s3|gs|az):/+(.*)", re.DOTALL)
# s3fs sends twice this, all that S3 allows, in one request. Of a killed upload in parts, S3 would
# keep the parts unseen, and charge for them.
_S3_UPLOAD = {"chunksize": 5 * 2**29}
READS_AT_ONCE = 16  # A request takes far longer than an image does in the network.
# Where S3 is, apart from who asks.
PLACE_VARIABLES = ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_REGION", "AWS_DEFAULT_REGION")


class StoreError(BundleError):
    """An object store does not answer, or refuses."""

    code = "store_unavailable"


class StoredObject(NamedTuple):
    size: int
    tag: str  # changes with the content


def url_of(path: str | os.PathLike[str]) -> str | None:
    """None for a path on this machine."""
    if not (match := _URL.fullmatch(PurePath(path).as_posix())):
        return None
    scheme, place = match.groups()
    bucket, *folders = place.split("/")
    if not re.fullmatch(r"(anonymous@)?\w[\w.-]*", bucket) or ".." in folders or "?" in place:
        # The URL is not repeated, since it may hold a password.
        raise SettingsError(
            f"Write a place in an object store as {scheme}://BUCKET/FOLDER, and give credentials "
            "and the endpoint in the environment."
        )
    return f"{scheme}://{place}"


def shown(path: str | os.PathLike[str]) -> str:
    """A path or a URL, as its user wrote it."""
    return url_of(path) or os.fspath(path)


class Store:
    """The objects below one URL, by their keys from there. Failures raise StoreError."""

    def __init__(self, url: str, *, long_job: bool = False) -> None:
        """For a `long_job` it retries more. Otherwise each request has a deadline."""
        self.url, self._long_job = url, long_job
        self._scheme, place = url.split("://", 1)
        self._prefix = place.removeprefix("anonymous@")
        with self._explained("open"):
            self._files = _file_system(self._scheme, self._prefix != place, long_job)

    @property
    def _deadline(self) -> float | None:
        return None if self._long_job else TIMEOUT_SECONDS

    def objects(self, folder: str = "", depth: int | None = None) -> dict[str, StoredObject]:
        """By their keys from `folder`."""
        start = f"{self._prefix}/{folder}".rstrip("/") + "/"
        with self._explained("list"):
            found = self._files.find(start[:-1], depth, detail=True, timeout=self._deadline)
        return {
            name.removeprefix(start): StoredObject(info["size"], _tag(info))
            for name, info in found.items()
            if name.startswith(start) and not name.endswith("/") and info["type"] == "file"
        }

    def size(self, key: str) -> int | None:
        """None if there is no such object."""
        with self._explained(f"read {key} in"), suppress(FileNotFoundError):
            info = self._files.info(f"{self._prefix}/{key}", timeout=self._deadline)
            return info["size"] if info["type"] == "file" else None
        return None

    def read_small(self, key: str) -> bytes | None:
        """In one request. None for a large, empty or missing object, which `size` tells apart."""
        with self._explained(f"read {key} in"), suppress(OSError):  # S3 has no range of nothing.
            path = f"{self._prefix}/{key}"
            data = self._files.cat_file(path, start=0, end=_PART_BYTES, timeout=self._deadline)
            return data if len(data) < _PART_BYTES else None
        return None

    def parts(self, key: str, size: int) -> Iterator[bytes]:
        for start in range(0, size, _PART_BYTES):
            # A small one is read to its end, even if it has grown since it was listed.
            span = {"start": start, "end": start + _PART_BYTES} if size > _PART_BYTES else {}
            with self._explained(f"read {key} in"):
                part = self._files.cat_file(f"{self._prefix}/{key}", timeout=self._deadline, **span)
            yield part

    def write(self, key: str, data: bytes) -> None:
        """An object appears whole or not at all."""
        seconds = TIMEOUT_SECONDS + len(data) // _SLOWEST_UPLOAD
        options = _S3_UPLOAD if self._scheme == "s3" else {}
        with self._explained(f"write {key} to", seconds):
            self._files.pipe_file(f"{self._prefix}/{key}", data, timeout=seconds, **options)

    def delete(self, key: str) -> None:
        with self._explained(f"delete {key} in"):
            self._files.rm_file(f"{self._prefix}/{key}", timeout=self._deadline)

    @contextmanager
    def _explained(self, action: str, seconds: float | None = None) -> Iterator[None]:
        try:
            yield
        except MissingExtraError:
            raise
        except Exception as error:  # Each store's library has errors of its own.
            cause = str(error).rstrip(".") or type(error).__name__
            if isinstance(error, TimeoutError):
                cause = f"no answer within {seconds or TIMEOUT_SECONDS:g} s"
            raise StoreError(
                f"Cannot {action} {self.url}: {cause}. Check the bucket, the endpoint and the "
                "credentials."
            ) from None


def _file_system(scheme: str, anonymous: bool, long_job: bool) -> Any:
    purpose = f"A path at {scheme}://"
    options: dict[str, Any] = {"token": "anon"} if anonymous else {}
    if scheme == "s3":
        require("s3fs", extra="s3", purpose=purpose)
        options = {
            "anon": anonymous,
            "max_concurrency": 1,  # With more, each read first asks for the size.
            # Unlike Amazon's other clients, botocore reads only AWS_DEFAULT_REGION.
            "client_kwargs": {"region_name": os.environ.get("AWS_REGION") or None},
            "config_kwargs": {
                # More attempts would outlast a deadline, and so hide the cause.
                "retries": {"total_max_attempts": 5 if long_job else 2},
                "max_pool_connections": READS_AT_ONCE,
            },
        }
    fsspec = require("fsspec", extra="s3", purpose=purpose)
    try:
        # A shared instance would keep the credentials that a notebook's user has since mended.
        return fsspec.filesystem(
            scheme, use_listings_cache=False, skip_instance_cache=True, **options
        )
    except ImportError:
        package = "gcsfs" if scheme == "gs" else "adlfs"
        raise MissingExtraError(f"{purpose} needs {package}. Run: pip install {package}") from None


def _tag(info: dict[str, Any]) -> str:
    return str(info.get("ETag") or info.get("etag") or info.get("LastModified"))


def check_local(path: str | os.PathLike[str], option: str) -> None:
    """Or a URL would become a folder named `s3:`, here."""
    if url_of(path):
        raise SettingsError(
            f"{option} must be a path on this machine: only bundles are written to an object "
            "store. Give a local path, and copy it with the store's own tool."
        )
