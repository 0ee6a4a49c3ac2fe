"""Why a request about jobs is refused or a job fails, and how the disk's faults become those."""

import errno
import os
import shutil
import sqlite3
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, ClassVar

from ...models.base.errors import find_resource_error
from ..base.errors import ServiceError

_FREE_MARGIN_BYTES = 64 * 2**20


class UnknownJobError(ServiceError):
    code = "job_not_found"
    status = 404


class IncompleteJobError(ServiceError):
    code = "job_incomplete"
    status = 409


class FilesLostError(ServiceError):
    code = "job_files_lost"
    status = 410

    def __init__(self) -> None:
        super().__init__(
            "The job's files were deleted from the server's state folder, or cut short. "
            "Send the archive again, and remove jobs only with DELETE /v1/jobs/ID."
        )


class FormatUnavailableError(ServiceError):
    code = "format_unavailable"
    status = 406


class BundleChangedError(ServiceError):
    code = "bundle_changed"
    status = 409


class OversizedArchiveError(ServiceError):
    code = "archive_too_large"
    status = 413


class InvalidArchiveError(ServiceError):
    code = "invalid_archive"
    status = 422


class TooManyJobsError(ServiceError):
    code = "too_many_jobs"
    status = 429
    headers: ClassVar = {"Retry-After": "30"}


class CrashError(ServiceError):
    code = "crashed"

    @classmethod
    def of_image(cls) -> "CrashError":
        return cls(
            "The server died each time that it scored this image, which was given up. "
            "Export it afresh, or give the server more memory."
        )


class JobsUnavailableError(ServiceError):
    code = "jobs_unavailable"
    status = 503
    headers: ClassVar = {"Retry-After": "2"}


class StoreBusyError(JobsUnavailableError):
    """Says nothing about any one job."""


class StoreLostError(JobsUnavailableError):
    def __init__(self) -> None:
        super().__init__(
            "Files were deleted from the server's state folder, and it is opening its job store "
            "again. Retry in a moment."
        )


class DiskFullError(ServiceError):
    code = "disk_full"
    status = 507

    def __init__(self) -> None:
        super().__init__(
            "The disk that holds the server's jobs is full. "
            "Delete old jobs or free some space there, and send the archive again."
        )


def is_disk_full(error: Exception) -> bool:
    if isinstance(error, OSError):
        return error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    # SQLite reports a spent quota as a failed write.
    full = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_WRITE)
    return getattr(error, "sqlite_errorcode", None) in full


@contextmanager
def full_disk_explained() -> Iterator[None]:
    try:
        yield
    except (OSError, sqlite3.Error) as error:
        if is_disk_full(error):
            raise DiskFullError from None
        raise


@contextmanager
def shortage_explained() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        shortage = find_resource_error(error)
        # SQLite gives no errno: short of open files, it is "unable to open database file".
        if shortage or (isinstance(error, sqlite3.OperationalError) and not is_disk_full(error)):
            cause = shortage.strerror if shortage else error
            raise StoreBusyError(
                f"The job store cannot be used just now ({cause}). Retry in a moment. "
                "If it lasts, check the server's limit on open files and its state folder."
            ) from None
        raise


def check_room(folder: Path, size: int) -> None:
    """New jobs leave a margin, for the results of those that were accepted before."""
    total, _, free = shutil.disk_usage(folder)
    if total and free - size < min(_FREE_MARGIN_BYTES, total // 10):  # Some mounts report no size.
        raise DiskFullError


def sync_file(file: IO[bytes]) -> None:
    file.flush()
    os.fsync(file.fileno())


def sync_folders(*folders: Path) -> None:
    """Make the names in them survive a power cut."""
    if sys.platform == "win32":
        return
    for folder in folders:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
