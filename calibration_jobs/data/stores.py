"""Files in an object store, through pyarrow's file systems, which are Ray's too."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from ...models.base.errors import DataError, SettingsError
from ...models.base.extras import require

# Where the store is. Workers are told these; their credentials are their own.
PLACE_VARIABLES = ("AWS_ENDPOINT_URL", "AWS_REGION", "AWS_DEFAULT_REGION")
# pathlib turns s3:// into s3:/.
_SCHEME = re.compile(r"(s3|gs):/+")
_ATTEMPTS = 5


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
            f"{option} must be a path on this machine: only images are read from an object "
            "store. Copy it with the store's own tool."
        )


def is_file(url: str) -> bool:
    with _opened(url) as (store, key):
        return store.get_file_info(key).is_file


def list_files(url: str, *, recursive: bool) -> list[str]:
    """Their names below the folder `url`. There are none if there is no such folder."""
    with _opened(url) as (store, key):
        wanted = _file_systems().FileSelector(key, allow_not_found=True, recursive=recursive)
        return [info.path[len(key) + 1 :] for info in store.get_file_info(wanted) if info.is_file]


def read_file(url: str, most: int) -> bytes | int | None:
    """The content; or the size, if that is over `most`; or None if there is no such file."""
    with _opened(url) as (store, key):
        try:
            with store.open_input_file(key) as file:
                return file.size() if file.size() > most else file.read()
        except (FileNotFoundError, IsADirectoryError):
            return None


@contextmanager
def _opened(url: str) -> Iterator[tuple[Any, str]]:
    """A store that fails ends the job: skipping its images would hide an outage."""
    scheme, _, place, *rest = url.split("/", 3)
    try:
        yield _store(scheme, place), "/".join([place.removeprefix("anonymous@"), *rest])
    except (OSError, ValueError) as error:
        raise DataError(
            f"Cannot read {url}: {error}. Check the bucket, the endpoint, and the credentials on "
            "this machine and on every worker."
        ) from None


@cache
def _store(scheme: str, place: str) -> Any:
    systems = _file_systems()
    anonymous = place.startswith("anonymous@")
    if scheme == "gs:":
        return systems.GcsFileSystem(anonymous=anonymous)
    endpoint, *regions = map(os.environ.get, PLACE_VARIABLES)
    if endpoint:
        region = regions[0] or regions[1] or "us-east-1"
    else:
        region = systems.resolve_s3_region(place.removeprefix("anonymous@"))
    return systems.S3FileSystem(
        anonymous=anonymous,
        endpoint_override=endpoint or None,
        region=region,
        retry_strategy=systems.AwsStandardS3RetryStrategy(_ATTEMPTS),
    )


def _file_systems() -> Any:
    return require("pyarrow.fs", extra="ray", purpose="Reading from an object store")
