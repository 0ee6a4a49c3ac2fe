"""The images in a zip or tar archive, in its own order. Nothing is unpacked to disk.

`tarfile` parses a tar, in one pass. The rest is limits that it lacks, and a check that the archive
is whole. A zip is parsed here, since `zipfile` (of Python 3.11; each point has a test):

- loads the whole directory before a limit can be checked: 57 MiB for 100,000 entries, against
  0.07 MiB here, and a job may have a million;
- puts no bound on bzip2 or LZMA: the first KiB of a 179-byte archive took 141 MiB;
- fails on the wrapped offsets that macOS writes past 4 GiB.
"""

import bz2
import gzip
import io
import lzma
import stat
import struct
import tarfile
import zlib
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any, BinaryIO, NamedTuple

from ..base.errors import ImageError, ImageTooLargeError, LaplaceServeError
from .files import REFUSALS, file_kind, has_image_suffix, is_clutter

# Bare bytes, as in a plain tar. No method of zip has this number.
UNPACKED = 2**16
# For the history that an xz or LZMA stream may ask to keep. `xz -9` needs 65 MiB.
_LZMA_MEMORY = 2**27
# For all the headers of one entry, which `tarfile` would read into memory whatever their size.
_TAR_HEADER_BYTES = 2**20
_SIGNATURE_BYTES = 1024
_STEP = 2**18

# The records of a zip.
_END = struct.Struct("<4sH4xHIIH")
_END_64 = struct.Struct("<4s28xQQQ20x")  # with the locator that follows it
_LISTING = struct.Struct("<4s4xHH4xIIIHHH4xII")
_LOCAL = struct.Struct("<4s22xHH")
_STORED, _DEFLATE, _BZIP2, _LZMA = 0, 8, 12, 14
_OTHER_METHODS = {9: "Deflate64", 93: "Zstandard", 95: "xz", 98: "PPMd"}
_ENCRYPTED, _UTF8 = 0x1, 0x800
_ZIP64_FIELD, _UNICODE_NAME_FIELD = 0x0001, 0x7075
_WRAP = 2**32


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
    # Gives the first so many bytes, until it has given all or the next entry is asked for. Raises
    # ImageError for damage that spares the other entries.
    read: Callable[[int], bytes]
    # None where the content cannot be reached but from the front of the archive.
    place: Place | None = None


def read_entries(path: Path, limits: Limits) -> Generator[Entry, None, None]:
    """Every entry, image or not. Raises ArchiveError, which may come after the last of them."""
    with path.open("rb") as file:
        try:
            for count, entry in enumerate(_entries(file, limits), 1):
                limits.check(entries=count)
                yield entry._replace(name=entry.name.removeprefix("./"))
        except struct.error:
            raise _damaged("a header is cut short") from None


def is_image(entry: Entry) -> bool:
    """By its name, so that a broken image is reported, or else by its first bytes."""
    if entry.is_folder or is_clutter(entry.name):
        return False
    if has_image_suffix(entry.name):
        return True
    try:
        return not entry.is_link and file_kind(entry.read(_SIGNATURE_BYTES)) not in REFUSALS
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
        return _zip_content(file, place, place.size)
    file.seek(place.offset)
    return file.read(place.size)


def _entries(file: BinaryIO, limits: Limits) -> Iterator[Entry]:
    start = file.read(_SIGNATURE_BYTES)
    file.seek(max(file.seek(0, io.SEEK_END) - _END.size, 0))
    ends_as_zip = file.read(4) == b"PK\x05\x06"  # as the last part of a split one does
    file.seek(0)
    if ends_as_zip or start.startswith((b"PK\x03\x04", b"PK00PK")):
        return _zip_entries(file, limits)
    return tar_entries(file, limits)


def _damaged(cause: object) -> ArchiveError:
    return ArchiveError(
        f"The archive is truncated or damaged ({cause}). Pack or copy it again, and resend it."
    )


def tar_entries(file: BinaryIO, limits: Limits) -> Iterator[Entry]:
    with _as_archive_errors():
        stream = _ForwardStream(unpacked := _decompressed(file))
        try:
            source: Any = stream
            tar = tarfile.TarFile(fileobj=source, encoding="utf-8", errors="backslashreplace")
        except tarfile.ReadError:
            raise ArchiveError(
                "This is not a zip or tar archive (split zips, 7z, RAR and Zstandard are not "
                "read). Pack the images as one zip, or a tar that is plain or in gzip, bzip2 or "
                "xz. With curl, send its content: -F file=@images.zip"
            ) from None
        holes = 0
        while member := tar.next():
            # `tarfile` would keep both for every entry so far.
            vars(tar)["members"].clear()
            tar.pax_headers = {}
            if member.size < 0:
                raise _damaged("an entry has a negative size")
            holes += member.size if member.issparse() else 0
            limits.check(unpacked_bytes=tar.offset + holes)
            stream.reach = tar.offset + _TAR_HEADER_BYTES  # Its content, and the next headers.
            if member.isfile():
                read = partial(_tar_content, tar.extractfile(member))
                is_bare = unpacked is file and not member.issparse()
                size, offset = member.size, member.offset_data
                place = Place(UNPACKED, 0, size, size, offset) if is_bare else None
                yield Entry(member.name, size, False, False, read, place)
            else:
                is_link = member.issym() or member.islnk()
                yield Entry(member.name, 0, is_link, not is_link, bytes)
        # `tarfile` takes a missing or broken header for the end, and would lose the rest unseen.
        if stream.last != bytes(tarfile.BLOCKSIZE):
            raise _damaged("it stops before the mark that ends a tar")
        while rest := stream.advance(_STEP):  # To the end, where the compression has its checksum.
            limits.check(unpacked_bytes=stream.tell())
            if rest.strip(b"\0"):
                raise _damaged("more data follows its end")


def _tar_content(content: Any, count: int) -> bytes:
    with _as_archive_errors():
        # A look at the first bytes leaves them in the buffer, since the stream cannot step back.
        return content.peek(count)[:count] if count <= _SIGNATURE_BYTES else content.read(count)


@contextmanager
def _as_archive_errors() -> Iterator[None]:
    try:
        yield
    except (tarfile.TarError, EOFError, zlib.error, lzma.LZMAError, OSError) as error:
        raise _damaged(error) from None
    except (ValueError, IndexError, OverflowError, RecursionError):
        raise _damaged("an entry has a broken header") from None


def _decompressed(file: BinaryIO) -> Any:
    start = file.read(10)
    file.seek(0)
    if start.startswith(b"\x1f\x8b"):
        return gzip.GzipFile(fileobj=file)
    if start.startswith(b"BZh") and start.endswith(b"1AY&SY"):
        return bz2.BZ2File(file)
    if start.startswith(b"\xfd7zXZ\0"):
        return io.BufferedReader(_LimitedXzReader(file))
    return file


class _ForwardStream:
    """Never goes back, which in a compressed file would mean starting again from the front."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream, self._position = stream, 0
        self.reach = _TAR_HEADER_BYTES  # the position up to which `tarfile` may read
        self.last = b""  # what it has read last

    def tell(self) -> int:
        return self._position

    def seekable(self) -> bool:
        return True

    def seek(self, position: int) -> None:
        if position < self._position:
            raise _damaged("its entries overlap")
        while self._position < position and self.advance(min(position - self._position, _STEP)):
            pass

    def read(self, count: int) -> bytes:
        if not 0 <= count <= self.reach - self._position:
            raise _damaged("an entry's header is too large")
        self.last = self.advance(count)
        return self.last

    def advance(self, count: int) -> bytes:
        data = self._stream.read(count)
        self._position += len(data)
        return data


class _LimitedXzReader(io.RawIOBase):
    """`lzma.open` takes no limit on memory, and a stream may ask for a history of 4 GiB."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._unpacker = lzma.LZMADecompressor(memlimit=_LZMA_MEMORY)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = b""
        while not data:
            packed = b""
            if self._unpacker.eof:  # Another stream may follow, after padding.
                packed = self._unpacker.unused_data.lstrip(b"\0")
                while not packed:
                    if not (packed := self._file.read(_STEP)):
                        return 0
                    packed = packed.lstrip(b"\0")
                self._unpacker = lzma.LZMADecompressor(memlimit=_LZMA_MEMORY)
            elif self._unpacker.needs_input and not (packed := self._file.read(_STEP)):
                raise EOFError("the compressed data stops early")
            data = self._unpacker.decompress(packed, len(buffer))
        buffer[: len(data)] = data
        return len(data)


def _zip_entries(file: BinaryIO, limits: Limits) -> Iterator[Entry]:
    position, end, shift = _find_directory(file, limits)
    # Past 4 GiB, macOS lets offsets wrap around instead of writing Zip64.
    wraps = shift > 0 and shift % _WRAP == 0
    unpacked = offset = 0
    while position < end:  # Not by the stated count, which macOS lets wrap too.
        file.seek(position)
        mark, flags, method, crc, packed_size, size, *lengths, mode, start = _record(file, _LISTING)
        if mark != b"PK\x01\x02":
            raise _damaged("its list of files is broken")
        raw_name, fields = file.read(lengths[0]), _extra_fields(file.read(lengths[1]))
        position += _LISTING.size + sum(lengths)
        size, packed_size, start = _widened([size, packed_size, start], fields)
        offset = offset + (start - offset) % _WRAP if wraps else start + shift
        name = _name(raw_name, flags, fields)
        _check_readable(name, flags, method)
        unpacked += max(size, packed_size)
        limits.check(unpacked_bytes=unpacked)
        place = Place(method, crc, packed_size, size, offset)
        read = partial(_zip_content, file, place)
        yield Entry(name, size, stat.S_ISLNK(mode >> 16), name.endswith("/"), read, place)


def _find_directory(file: BinaryIO, limits: Limits) -> tuple[int, int, int]:
    """Its start and end, and how far that start is from where the archive says it is."""
    tail_start = file.seek(max(file.seek(0, io.SEEK_END) - _END.size - 2**16, 0))
    tail = file.read()
    found = tail.rfind(b"PK\x05\x06", 0, len(tail) - _END.size + 4)
    if found < 0:
        raise _damaged("the list of files that ends a zip is missing")
    end = tail_start + found
    _, disk, count, size, start, _ = _END.unpack_from(tail, found)
    if disk not in (0, 0xFFFF):
        raise ArchiveError("This is one part of a split zip. Pack the images as a single file.")
    if end >= _END_64.size:
        file.seek(end - _END_64.size)
        mark, *wide = _record(file, _END_64)
        if mark == b"PK\x06\x06":
            end, (count, size, start) = end - _END_64.size, wide
    limits.check(entries=count)
    shift = end - size - start
    # 4 is for the mark "PK00". With any other, this may be the list of a zip inside a cut one.
    if size > end or shift < 0 or shift % _WRAP not in (0, 4):
        raise _damaged("its list of files is out of place")
    return end - size, end, shift


def _record(file: IO[bytes], layout: struct.Struct) -> tuple[Any, ...]:
    return layout.unpack(file.read(layout.size))


def _extra_fields(data: bytes) -> dict[int, bytes]:
    fields, position = {}, 0
    while position + 4 <= len(data):
        kind, length = struct.unpack_from("<HH", data, position)
        fields[kind] = data[position + 4 : position + 4 + length]
        position += 4 + length
    return fields


def _widened(numbers: list[int], fields: dict[int, bytes]) -> list[int]:
    wide = io.BytesIO(fields.get(_ZIP64_FIELD, b""))
    return [int.from_bytes(wide.read(8), "little") if n == _WRAP - 1 else n for n in numbers]


def _name(raw: bytes, flags: int, fields: dict[int, bytes]) -> str:
    unicode = fields.get(_UNICODE_NAME_FIELD, b"")
    if unicode[1:5] == zlib.crc32(raw).to_bytes(4, "little"):
        raw = unicode[5:] or raw
    try:
        name = raw.decode()  # macOS writes UTF-8 without setting the flag.
    except UnicodeDecodeError:
        name = raw.decode("utf-8" if flags & _UTF8 else "cp437", "backslashreplace")
    return name.replace("\\", "/")  # as PowerShell writes folders


def _check_readable(name: str, flags: int, method: int) -> None:
    if flags & _ENCRYPTED:
        raise ArchiveError("The zip is encrypted. Pack it again without a password.")
    if method not in (_STORED, _DEFLATE, _BZIP2, _LZMA):
        raise ArchiveError(
            f"{name[:100]!r} is compressed with {_OTHER_METHODS.get(method, f'method {method}')}, "
            "which is not read. Pack the images again as a tar, or with plain Deflate."
        )


def _zip_content(file: IO[bytes], member: Place, count: int) -> bytes:
    count = min(count, member.size)
    try:
        file.seek(member.offset)
        mark, *lengths = _record(file, _LOCAL)
        file.seek(sum(lengths), io.SEEK_CUR)
        data = _unpack(file, member, count)
        is_right = count < member.size or zlib.crc32(data) == member.crc
        if mark == b"PK\x03\x04" and len(data) == count and is_right:
            return data
    except (struct.error, zlib.error, lzma.LZMAError, OSError, ValueError, OverflowError):
        pass
    raise ImageError("This file is damaged inside the zip. Pack it again.")


def _unpack(file: IO[bytes], member: Place, count: int) -> bytes:
    if member.method == _STORED:
        return file.read(count)
    end = file.tell() + member.packed_size
    unpacker = _unpacker(file, member.method)
    data = bytearray()
    while len(data) < count and not unpacker.eof:
        packed = file.read(max(min(_STEP, end - file.tell()), 0))
        if not packed:
            break
        data += unpacker.decompress(packed, count - len(data))
    return bytes(data)


def _unpacker(file: IO[bytes], method: int) -> Any:
    if method == _DEFLATE:
        return zlib.decompressobj(-zlib.MAX_WBITS)
    if method == _BZIP2:
        return bz2.BZ2Decompressor()
    # The same five bytes of properties begin an .lzma file, followed there by an unknown size.
    unpacker = lzma.LZMADecompressor(lzma.FORMAT_ALONE, _LZMA_MEMORY)
    unpacker.decompress(file.read(9)[4:] + b"\xff" * 8)
    return unpacker
