"""Write a file or a folder so that readers see all of the old one or all of the new one."""

import ctypes
import os
import shutil
import sys
import uuid
from collections.abc import Mapping, Set
from pathlib import Path

from ..base.errors import SettingsError

_CLUTTER = {".DS_Store", "Thumbs.db"}


def check_replaceable(path: Path, own_names: Set[str], marker: str, kind: str) -> None:
    """Refuse a place that cannot be written, or where the user's other files would be lost."""
    if path.is_dir():
        names = {entry.name for entry in path.iterdir()} - _CLUTTER
        foreign = sorted(names - own_names if marker in names else names)
        if foreign:
            raise SettingsError(
                f"{path} holds {foreign[0]}, which would be lost when the {kind} replaces the "
                f"folder. Give a new folder, such as {path / kind}."
            )
    elif path.exists():
        raise SettingsError(f"{path} is a file, and a {kind} is a folder. Give another name.")
    parent = next(folder for folder in path.resolve().parents if folder.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK | os.X_OK):
        raise SettingsError(f"Cannot write {path}: {parent} is not a writable folder.")


def write_file(path: Path, data: bytes, *, concurrent: bool = False) -> None:
    """After a kill, the file is the old one or the new one, and whole.

    The next write reuses what a kill left behind, unless writers may be `concurrent`.
    """
    unique = f".{uuid.uuid4().hex[:8]}" if concurrent else ""
    partial = path.with_name(f".{path.name}{unique}.partial")
    try:
        _write_to_disk(partial, data)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_folder(path: Path, files: Mapping[str, bytes]) -> None:
    path = path.resolve()
    staging = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        staging.mkdir(parents=True)
        for name, data in files.items():
            _write_to_disk(staging / name, data)
        if not path.exists():
            staging.rename(path)
        elif not _exchange(staging, path):
            _replace_in_two_steps(staging, path)
    except OSError as error:
        raise SettingsError(
            f"Cannot write {path}: {error.strerror}. Free some space or give another folder; "
            "nothing there was changed."
        ) from None
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _write_to_disk(path: Path, data: bytes) -> None:
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def _exchange(first: Path, second: Path) -> bool:
    """Swap two folders in one step, where the system and the file system can."""
    if sys.platform == "win32":
        return False
    libc = ctypes.CDLL(None)
    at_cwd, swap = -100, 2
    if hasattr(libc, "renameat2"):
        return libc.renameat2(at_cwd, bytes(first), at_cwd, bytes(second), swap) == 0
    if hasattr(libc, "renamex_np"):
        return libc.renamex_np(bytes(first), bytes(second), swap) == 0
    return False


def _replace_in_two_steps(staging: Path, path: Path) -> None:
    """A kill between the two renames leaves the old folder whole, under a hidden name."""
    retired = staging.with_suffix(".old")
    path.rename(retired)
    try:
        staging.rename(path)
    except BaseException:
        retired.rename(path)
        raise
    shutil.rmtree(retired, ignore_errors=True)
