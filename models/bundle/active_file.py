"""The file `active`, which names the bundle that a model serves."""

import os
import unicodedata
from pathlib import Path, PurePosixPath

from ..base.errors import BundleError
from ..io.folders import write_file
from ..io.text import decode_text

ACTIVE = "active"
SPELLINGS = (ACTIVE, "active.txt")  # Notepad and TextEdit add the suffix unasked.
_MAX_BYTES = 2**16


def find_active(model: Path) -> Path | None:
    found = _active_files(model)
    return found[0] if found else None


def read_active(file: Path) -> str:
    """A folder's name or a version."""
    remedy = "Write one folder's name in it, or delete it to serve the newest bundle."
    try:
        if file.is_dir():  # `ln -s v1 active`
            return file.name
        if not file.is_file() or file.stat().st_size > _MAX_BYTES:
            raise BundleError(f"{file} is not a short text file. {remedy}")
        text = decode_text(file.read_bytes(), file, BundleError)
    except OSError as error:
        raise BundleError(f"Cannot read {file}: {error.strerror}. Check its permissions.") from None
    lines = [line.strip(" \ufeff\u200b\x1a") for line in text.splitlines()]
    lines = [line for line in lines if line and not line.startswith("#")]
    if len(lines) != 1:
        raise BundleError(f"{file} has {len(lines)} lines of text. {remedy}")
    return folder_name(lines[0].split(" #")[0].strip().strip("\"'“”‘’"), file.parent)


def folder_name(text: str, model: Path) -> str:
    """Takes `v1/`, `./v1` and a path through the model's folder as `v1`."""
    path = PurePosixPath(text.replace("\\", "/"))
    is_here = len(path.parts) == 1 or path.parent.name == model.absolute().name
    return path.name if is_here else text


def same_name(first: str, second: str) -> bool:
    # macOS stores an accent apart from its letter.
    return unicodedata.normalize("NFC", first) == unicodedata.normalize("NFC", second)


def write_active(model: Path, choice: str) -> None:
    """In one step, so that no server reads half of it."""
    write_file(find_active(model) or model / ACTIVE, os.fsencode(choice) + b"\n", concurrent=True)


def clear_active(model: Path) -> None:
    for file in reversed(_active_files(model)):
        file.unlink()


def _active_files(model: Path) -> list[Path]:
    files = (file for file in model.iterdir() if file.name.lower() in SPELLINGS)
    return sorted(files, key=lambda file: (len(file.name), file.name != ACTIVE))
