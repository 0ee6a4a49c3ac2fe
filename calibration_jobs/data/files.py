"""Data sets that keep each image in a file of its own."""

import hashlib
import os
import re
import stat
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ...models.base.errors import ImageError, ImageTooLargeError
from ...models.images.batches import Source, Unread
from .dataset import Dataset, Item

# Smaller files go to the decoder whatever they hold, since it explains a refusal best.
_UNCHECKED_BYTES = 16 << 20
MAX_FILE_BYTES = 1 << 30
_SIGNATURE_BYTES = 132
_IMAGE_SIGNATURE = re.compile(
    rb"""\xff\xd8\xff | \x89PNG | GIF8[79]a | BM.{4}\0{4} | II[*+]\0 | MM\0[*+] | RIFF.{4}WEBP
    | .{4}ftyp(?:avi[fs]|hei[cxms]|hev[cx]|m[is]f1) | \0\0\0\x0c(?:jP|JXL) | \xff\x4f\xff\x51
    | P[1-6]\s+[\#\d] | .{128}DICM""",
    re.DOTALL | re.VERBOSE,
)


@dataclass(eq=False, repr=False)
class FileDataset(Dataset):
    path: Path | str
    names: Sequence[str]
    # Absolute paths, as text because a million Path objects are slow and large.
    files: Sequence[str]
    labels: Sequence[str | None] | None = None
    groups: Sequence[str] | None = None
    ignored: Sequence[str] = ()
    label_fault: str | None = None
    lines: Sequence[int] | None = None

    @cached_property
    def fingerprint(self) -> str:  # pyright: ignore[reportIncompatibleMethodOverride]
        digest = hashlib.sha256()
        for file in self.files:
            status = file_status(file)
            state = f"{status.st_size} {status.st_mtime_ns}" if status else "missing"
            digest.update(os.fsencode(f"{file}\0{state}\0"))
        return digest.hexdigest()

    def item(self, index: int) -> Item:
        return _read(self.files[index])

    def sources(self, start: int = 0) -> Iterator[Source]:
        return (Unread(_read, self.files[index]) for index in range(start, len(self)))

    def locate(self, index: int) -> str:
        if self.lines is None:
            return printable(self.files[index])
        return f"{self.path}, line {self.lines[index]}"


def file_status(file: str) -> os.stat_result | None:
    """The status of a regular file, or None for anything else."""
    try:
        status = os.stat(file)  # noqa: PTH116 - three times as fast as through Path
    except (OSError, ValueError):
        return None
    return status if stat.S_ISREG(status.st_mode) else None


def starts_like_image(file: str) -> bool:
    if file_status(file) is None:  # Opening a pipe would wait for ever.
        return False
    try:
        with Path(file).open("rb") as stream:
            return _IMAGE_SIGNATURE.match(stream.read(_SIGNATURE_BYTES)) is not None
    except OSError:
        return False


def printable(name: str) -> str:
    """A file name with bytes that are not UTF-8 spelled out, so that JSON can hold it."""
    return name if name.isascii() else os.fsencode(name).decode("utf-8", "backslashreplace")


def missing_image(file: str) -> ImageError:
    return ImageError(f"There is no file at {file}. Restore it or mend the path.")


def oversized_image(size: int) -> ImageError:
    return ImageTooLargeError(f"This file of {size >> 20} MB is too large. Reduce the image.")


def _read(file: str) -> bytes | ImageError:
    status = file_status(file)
    if status is None:
        return missing_image(printable(file))
    if status.st_size > _UNCHECKED_BYTES and not starts_like_image(file):
        return ImageError(f"This file of {status.st_size >> 20} MB is not an image. Leave it out.")
    if status.st_size > MAX_FILE_BYTES:
        return oversized_image(status.st_size)
    try:
        return Path(file).read_bytes()
    except OSError as error:
        return ImageError(f"Cannot read {printable(file)}: {error.strerror}.")
