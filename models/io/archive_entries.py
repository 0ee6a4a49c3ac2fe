"""What the readers of zip and tar archives have in common."""

from collections.abc import Callable
from typing import NamedTuple

from ..base.errors import LaplaceServeError

# For the history that an xz or LZMA stream may ask to keep. `xz -9` needs 65 MiB.
LZMA_MEMORY = 2**27
# Bare bytes, as in a plain tar. No method of zip has this number.
UNPACKED = 2**16


class ArchiveError(LaplaceServeError):
    """An archive as a whole cannot be read."""

    code = "invalid_archive"


class ArchiveTooLargeError(ArchiveError):
    code = "archive_too_large"


class Limits(NamedTuple):
    entries: int
    unpacked_bytes: int

    def check(self, *, entries: int = 0, unpacked_bytes: int = 0) -> None:
        if entries > self.entries:
            raise ArchiveTooLargeError(
                f"The archive has more than the limit of {self.entries} entries. "
                "Split it, or for a job raise `serve --max-archive-entries`."
            )
        if unpacked_bytes > self.unpacked_bytes:
            raise ArchiveTooLargeError(
                f"The archive unpacks to more than the limit of {self.unpacked_bytes} bytes. "
                "Split it, or for a job raise `serve --max-unpacked-bytes`."
            )


class Place(NamedTuple):
    """Where a file's content lies, for a reader that comes back to it."""

    method: int  # of zip, or UNPACKED
    crc: int
    packed_size: int
    size: int
    offset: int


class Entry(NamedTuple):
    """A file, link or folder. Its name is only ever text, never a path that is opened."""

    name: str
    size: int
    is_link: bool
    is_folder: bool
    # Gives the first so many bytes, until the next entry is asked for. Raises ImageError for
    # damage that spares the other entries.
    read: Callable[[int], bytes]
    # None where the content cannot be reached but from the front of the archive.
    place: Place | None = None


def damaged(cause: object) -> ArchiveError:
    return ArchiveError(
        f"The archive is truncated or damaged ({cause}). Pack or copy it again, and resend it."
    )
