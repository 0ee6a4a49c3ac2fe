"""A folder in an object store, reached through fsspec. Every request has a deadline."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import PurePath
from typing import Any, NamedTuple

from ..base.errors import BundleError, MissingExtraError, SettingsError
from ..base.extras import require

TIMEOUT_SECONDS = 15
_PART_BYTES = 2**22  # Read in parts, so that a slow line is not taken for an outage.
_SLOWEST_UPLOAD = 250_000  # bytes a second
# pathlib turns s3:// into s3:/.
_URL = re.compile(r"(s3|gs|az):/+(.*)", re.DOTALL)
# botocore's own retries would outlast the deadline, and so hide the cause.
_S3_OPTIONS = {"config_kwargs": {"retries": {"total_max_attempts": 2}}}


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
    if not re.fullmatch(r"\w[\w.-]*", bucket) or ".." in folders or "?" in place:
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

    def __init__(self, url: str) -> None:
        self.url = url
        scheme, self._prefix = url.split("://", 1)
        with self._explained("open"):
            self._files = _file_system(scheme)

    def objects(self) -> dict[str, StoredObject]:
        with self._explained("list"):
            found = self._files.find(self._prefix, detail=True, timeout=TIMEOUT_SECONDS)
        start = f"{self._prefix}/"
        return {
            name.removeprefix(start): StoredObject(info["size"], _tag(info))
            for name, info in found.items()
            if name.startswith(start) and not name.endswith("/") and info["type"] == "file"
        }

    def parts(self, key: str, size: int) -> Iterator[bytes]:
        for start in range(0, size, _PART_BYTES):
            # A small one is read to its end, even if it has grown since it was listed.
            span = {"start": start, "end": start + _PART_BYTES} if size > _PART_BYTES else {}
            with self._explained(f"read {key} in"):
                part = self._files.cat_file(
                    f"{self._prefix}/{key}", timeout=TIMEOUT_SECONDS, **span
                )
            yield part

    def write(self, key: str, data: bytes) -> None:
        """An object appears whole or not at all."""
        seconds = TIMEOUT_SECONDS + len(data) // _SLOWEST_UPLOAD
        with self._explained(f"write {key} to", seconds):
            self._files.pipe_file(f"{self._prefix}/{key}", data, timeout=seconds)

    def delete(self, key: str) -> None:
        with self._explained(f"delete {key} in"):
            self._files.rm_file(f"{self._prefix}/{key}", timeout=TIMEOUT_SECONDS)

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


def _file_system(scheme: str) -> Any:
    purpose = f"A bundle at {scheme}://"
    if scheme == "s3":
        require("s3fs", extra="s3", purpose=purpose)
    fsspec = require("fsspec", extra="s3", purpose=purpose)
    options = _S3_OPTIONS if scheme == "s3" else {}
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
