"""A zip or tar archive, read as the folder that it would unpack to."""

import hashlib
import posixpath
import struct
import tempfile
import threading
import weakref
from functools import cached_property
from pathlib import Path
from typing import IO

from ...models.base.errors import DataError, ImageError, ImageTooLargeError
from ...models.io.archive_entries import UNPACKED, ArchiveError, Entry, Limits, Place
from ...models.io.archives import is_image, read_at, read_entries, read_image
from .dataset import Dataset, Item
from .folders import folder_dataset, is_system_file

# The defaults of batch jobs.
_LIMITS = Limits(entries=1_000_000, unpacked_bytes=32 << 30)
_LARGEST_IMAGE_BYTES = 64 << 20
# Whether the image is in the temporary copy, and its Place.
_RECORD = struct.Struct("<?5Q")
_UNPACK = "Unpack it with another tool, and give the folder."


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
        self._identity = f"{path.resolve()} {status.st_size} {status.st_mtime_ns}"
        self.names = sorted(records)
        self._records = [records[name] for name in self.names]
        # `zip -r train.zip train` puts one folder around them all.
        wrapper = posixpath.commonprefix(self.names).rfind("/") + 1
        self.top = self.names[0][:wrapper] if self.names else ""
        folder = folder_dataset(path, [name[wrapper:] for name in self.names], self.names, ignored)
        self.labels, self.ignored = folder.labels, ignored
        if folder.label_fault:
            self.label_fault = f"{folder.label_fault} Unpack the archive to do so."

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(ascii(self._identity).encode()).hexdigest()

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
