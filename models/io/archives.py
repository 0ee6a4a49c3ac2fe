"""The images in a zip or tar archive, in its own order. Nothing is unpacked to disk."""

import io
import struct
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import IO, BinaryIO

from ..base.errors import ImageError, ImageTooLargeError
from .archive_entries import UNPACKED, ArchiveError, Entry, Limits, Place, damaged
from .signatures import REFUSALS, file_kind, has_image_suffix, is_clutter
from .tars import tar_entries
from .zips import zip_content, zip_entries

_HEAD_BYTES = 1024
_ZIP_END_BYTES = 22
_UNREAD_FORMATS = {
    b"7z\xbc\xaf\x27\x1c": "a 7z archive",
    b"Rar!\x1a\x07": "a RAR archive",
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard",
    b"\x04\x22\x4d\x18": "compressed with LZ4",
    b"PK\x07\x08": "one part of a split zip",
}


def read_entries(path: Path, limits: Limits) -> Generator[Entry, None, None]:
    """Every entry, image or not. Raises ArchiveError, which may come after the last of them."""
    with path.open("rb") as file:
        try:
            for count, entry in enumerate(_entries(file, limits), 1):
                limits.check(entries=count)
                yield entry._replace(name=entry.name.removeprefix("./"))
        except struct.error:
            raise damaged("a header is cut short") from None


def is_image(entry: Entry) -> bool:
    """By its name, so that a broken image is reported, or else by its first bytes."""
    if entry.is_folder or is_clutter(entry.name):
        return False
    if has_image_suffix(entry.name):
        return True
    try:
        return not entry.is_link and file_kind(entry.read(_HEAD_BYTES)) not in REFUSALS
    except ImageError:
        return True


def read_image(entry: Entry, max_bytes: int) -> bytes | ImageError:
    if entry.is_link:
        return ImageError(
            "This is a link, not the image itself. Pack with tar -h --hard-dereference, "
            "or with zip and no -y."
        )
    if entry.size > max_bytes:
        return ImageTooLargeError(
            f"The file has {entry.size} bytes, over the limit of {max_bytes}. "
            "Reduce the image, or for a job raise `serve --max-body-bytes`."
        )
    try:
        return entry.read(entry.size)
    except ImageError as error:
        return ImageError(str(error))  # without the frames that hold its bytes


def read_at(file: IO[bytes], place: Place) -> bytes:
    """An entry's content, in any order. Raises ImageError for damage."""
    if place.method != UNPACKED:
        return zip_content(file, place, place.size)
    file.seek(place.offset)
    return file.read(place.size)


def _entries(file: BinaryIO, limits: Limits) -> Iterator[Entry]:
    start = file.read(_HEAD_BYTES)
    file.seek(max(file.seek(0, io.SEEK_END) - _ZIP_END_BYTES, 0))
    ends_as_zip = file.read(4) == b"PK\x05\x06"  # as the last part of a split one does
    file.seek(0)
    if ends_as_zip or start.startswith((b"PK\x03\x04", b"PK00PK")):
        return zip_entries(file, limits)
    for mark, what in _UNREAD_FORMATS.items():
        if start.startswith(mark):
            raise ArchiveError(
                f"This is {what}, which is not read. Send one zip, or a tar that is plain or "
                "compressed with gzip, bzip2 or xz."
            )
    return tar_entries(file, limits)
