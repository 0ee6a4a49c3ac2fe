"""Images that are files: in class folders, in a flat folder, or in an archive of either."""

import hashlib
import os
import posixpath
import stat
import struct
import sys
import tempfile
import threading
import weakref
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO

from ...models.base.errors import DataError, ImageError, ImageTooLargeError
from ...models.images.batches import Source, Unread
from ...models.io.archives import (
    UNPACKED,
    ArchiveError,
    Entry,
    Limits,
    Place,
    is_image,
    read_at,
    read_entries,
    read_image,
)
from ...models.io.files import REFUSALS, file_kind, has_image_suffix, is_clutter
from .dataset import Dataset, Item, LazyStrings

# Smaller files go to the decoder whatever they hold, since it explains a refusal best.
_UNCHECKED_BYTES = 16 << 20
MAX_FILE_BYTES = 1 << 30
_SIGNATURE_BYTES = 1024
# These count as images, so that the user is told how to convert them.
_UNREAD_IMAGES = ("DICOM", "JPEG XL", "compact AVIF", "camera RAW")
# What a server's export of its random sample says about itself.
SAMPLE_NOTE = "sample.json"
_SPLIT_NAMES = {"train", "training", "val", "valid", "validation", "dev", "eval", "test", "testing"}
# For archives: the defaults of batch jobs.
_LIMITS = Limits(entries=1_000_000, unpacked_bytes=32 << 30)
_LARGEST_IMAGE_BYTES = 64 << 20
# Whether the image is in the temporary copy, and its Place.
_RECORD = struct.Struct("<?5Q")
_UNPACK = "Unpack it with another tool, and give the folder."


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


def open_folder(path: Path) -> FileDataset:
    root = path.resolve()
    above = frozenset(_identity(folder) for folder in root.parents)
    # The names lie in one buffer, since a list of a million strings is large.
    packed, ends, ignored = bytearray(), array("Q", [0]), []
    start = str(root).rstrip(os.sep) + os.sep
    for name in _walk(root, "", above):
        if has_image_suffix(name) or starts_like_image(start + name):
            packed += os.fsencode(name)
            ends.append(len(packed))
        else:
            ignored.append(printable(name))

    def name_at(at: int) -> str:
        return os.fsdecode(bytes(packed[ends[at] : ends[at + 1]]))

    names = LazyStrings(len(ends) - 1, lambda at: printable(name_at(at)))
    files = LazyStrings(len(ends) - 1, lambda at: start + name_at(at))
    return folder_dataset(path, names, files, ignored)


def folder_dataset(
    path: Path | str, names: Sequence[str], files: Sequence[str], ignored: Sequence[str]
) -> FileDataset:
    """The images at the relative paths `names`, labelled by their top folders."""
    if not names:
        others = f" (only other files, such as {ignored[0]})" if ignored else ""
        raise DataError(
            f"{path} holds no images{others}. Give a folder of images, a CSV file or an .npz file."
        )
    labels = [sys.intern(name.partition("/")[0]) if "/" in name else None for name in names]
    if not any(labels):
        return FileDataset(path, names, files, ignored=ignored)
    fault = _label_fault(path, names, labels)
    return FileDataset(path, names, files, labels, ignored=ignored, label_fault=fault)


class ArchiveDataset(Dataset):
    """Images are read in place. Those of a compressed tar, which can only be read from its front,
    are copied to a temporary file that has no name, and so goes with the process.
    """

    def __init__(self, path: Path) -> None:
        self.path = self._file = path
        self._lock = threading.Lock()
        try:
            status = path.stat()
            records, ignored = self._list()
        except ArchiveError as error:  # Its own remedy is for an upload.
            raise DataError(f"{path}: {str(error).partition('. ')[0]}. {_UNPACK}") from None
        except struct.error:
            raise DataError(f"{path}: The archive is damaged. {_UNPACK}") from None
        except OSError as error:
            raise DataError(
                f"Cannot read {path}: {error.strerror}. A compressed tar needs room for its images "
                f"in {tempfile.gettempdir()}, or in the folder that TMPDIR names."
            ) from None
        self._identity = ascii(f"{path.resolve()} {status.st_size} {status.st_mtime_ns}")
        self.names = sorted(records)
        self._records = [records[name] for name in self.names]
        # `zip -r train.zip train` puts one folder around them all.
        wrapper = posixpath.commonprefix(self.names).rfind("/") + 1
        self.top = self.names[0][:wrapper] if self.names else ""
        folder = folder_dataset(path, [name[wrapper:] for name in self.names], self.names, ignored)
        self.labels, self.ignored = folder.labels, ignored
        if folder.label_fault:
            self.label_fault = f"{folder.label_fault} Unpack the archive to do so."

    def item(self, index: int) -> Item:
        record = self._records[index]
        if isinstance(record, ImageError):
            return record
        is_copied, *place = _RECORD.unpack(record)
        try:
            if is_copied:
                with self._lock:
                    return read_at(self._copy, Place(*place))
            with self._file.open("rb") as file:
                return read_at(file, Place(*place))
        except ImageError as error:
            return ImageError(str(error))  # without the frames that hold its bytes
        except OSError as error:
            raise DataError(f"Cannot read {self.path}: {error.strerror}. Restore it.") from None

    def read_at_top(self, name: str) -> bytes | None:
        """A file that is no image, from the folder that holds all the images."""
        content = None
        for entry in read_entries(self._file, _LIMITS):
            if entry.name == self.top + name and not entry.is_folder:
                content = read_image(entry, _LARGEST_IMAGE_BYTES)
        if isinstance(content, ImageError):
            raise DataError(f"{self.path}: {name} is damaged, too large or a link. {_UNPACK}")
        return content

    def _list(self) -> tuple[dict[str, bytes | ImageError], list[str]]:
        records, ignored = {}, []
        for entry in read_entries(self._file, _LIMITS):
            if is_image(entry):
                records[entry.name] = self._record(entry)  # The last of a name wins, as on disk.
            elif not entry.is_folder and not is_system_file(entry.name):
                ignored.append(entry.name)
        return records, ignored

    def _record(self, entry: Entry) -> bytes | ImageError:
        if entry.size > _LARGEST_IMAGE_BYTES:
            return ImageTooLargeError(
                f"This file of {entry.size >> 20} MB is too large to be read from an archive. "
                "Unpack the archive, or reduce the image."
            )
        if entry.place and not entry.is_link:
            return _RECORD.pack(False, *entry.place)
        content = read_image(entry, _LARGEST_IMAGE_BYTES)
        if isinstance(content, ImageError):
            return content
        offset = self._copy.tell()
        self._copy.write(content)
        self._copy.flush()
        return _RECORD.pack(True, *Place(UNPACKED, 0, len(content), len(content), offset))

    @cached_property
    def _copy(self) -> IO[bytes]:
        file = tempfile.TemporaryFile()  # noqa: SIM115 - It lives as long as the data set.
        weakref.finalize(self, file.close)
        return file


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
            kind = file_kind(stream.read(_SIGNATURE_BYTES))
    except OSError:
        return False
    return kind not in REFUSALS or kind in _UNREAD_IMAGES


def is_system_file(relative_path: str) -> bool:
    return is_clutter(relative_path) or relative_path.rpartition("/")[2].lower() == SAMPLE_NOTE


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


def _walk(folder: Path, prefix: str, above: frozenset[tuple[int, int]]) -> Iterator[str]:
    """The relative name of every file but hidden and system files, in sorted order."""
    names = []
    try:
        identity = _identity(folder)
        if identity in above:  # A link that leads back up.
            return
        with os.scandir(folder) as entries:
            for entry in entries:
                name = entry.name + "/" if _is_folder(entry) else entry.name
                if not is_system_file(name):
                    names.append(name)
    except OSError as error:
        raise DataError(
            f"Cannot list {printable(str(folder))}: {error.strerror}. "
            "Make it readable, or move it out of the data."
        ) from error
    for name in sorted(names):
        if name.endswith("/"):
            yield from _walk(folder / name, prefix + name, above | {identity})
        else:
            yield prefix + name


def _identity(folder: Path) -> tuple[int, int]:
    status = folder.stat()
    return status.st_dev, status.st_ino


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # A link to itself.
        return False


def _label_fault(
    path: Path | str, names: Sequence[str], labels: Sequence[str | None]
) -> str | None:
    """Why the top folders cannot be taken as classes, if there is a reason."""
    folders = {label for label in labels if label}
    splits = sorted(folder for folder in folders if folder.lower() in _SPLIT_NAMES)
    # One such name among others is a class: CIFAR-100 has "train".
    wraps_class_folders = len(folders) == 1 and any(name.count("/") > 1 for name in names)
    if len(splits) > 1 or (splits and wraps_class_folders):
        return (
            f"{path} holds the splits of a data set ({', '.join(splits)}), not class folders. "
            f"Give one split, such as its folder {splits[-1]}. If these really are classes, list "
            "the images in a CSV file."
        )
    loose = [name for name, label in zip(names, labels, strict=True) if label is None]
    if not loose:
        return None
    folder = next(label for label in labels if label)
    return (
        f"{path} holds both folders (such as {folder}) and {len(loose)} loose image(s) (such as "
        f"{loose[0]}), so its labels are unclear. Move each image into its class folder, "
        "or list the images in a CSV file."
    )
