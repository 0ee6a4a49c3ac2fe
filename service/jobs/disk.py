"""Writes that last, and a disk that may be full."""

import errno
import os
import shutil
import sqlite3
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from ...models.base.errors import find_resource_error
from .errors import DiskFullError, StoreBusyError

_MARGIN = 64 * 2**20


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
    if total and free - size < min(_MARGIN, total // 10):  # Some mounts report no size.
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
