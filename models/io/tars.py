"""Tar archives, plain or compressed, in one pass from front to back.

`tarfile` parses them. The rest is limits that it lacks, and a check that the archive is whole.
"""

import bz2
import gzip
import io
import lzma
import math
import tarfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

from .archive_entries import LZMA_MEMORY, UNPACKED, ArchiveError, Entry, Limits, Place, damaged

# For all the headers of one entry, which `tarfile` would read into memory whatever their size.
_HEADER_BYTES = 2**20
_STEP = 2**18


def tar_entries(file: BinaryIO, limits: Limits) -> Iterator[Entry]:
    with _as_archive_errors():
        stream = _LimitedStream(unpacked := _decompressed(file), limits)
        try:
            source: Any = stream
            tar = tarfile.TarFile(fileobj=source, encoding="utf-8", errors="backslashreplace")
        except tarfile.ReadError:
            raise ArchiveError(
                "This is not a zip or tar archive. Pack the images first, and send the file's "
                "content; with curl, that is -F file=@images.zip"
            ) from None
        holes = 0
        while member := tar.next():
            # `tarfile` would keep both for every entry so far.
            vars(tar)["members"].clear()
            tar.pax_headers = {}
            if member.size < 0:
                raise damaged("an entry has a negative size")
            holes += member.size if member.issparse() else 0
            limits.check(unpacked_bytes=tar.offset + holes)
            is_link = member.issym() or member.islnk()
            if member.isfile() or is_link:
                read = _MemberReader(tar, member, stream).read
                place = Place(UNPACKED, 0, member.size, member.size, member.offset_data)
                is_bare = unpacked is file and not member.issparse()
                yield Entry(
                    member.name, member.size, is_link, False, read, place if is_bare else None
                )
            else:
                yield Entry(member.name, 0, False, True, bytes)
            stream.header_bytes_left = _HEADER_BYTES
        _check_end(stream)


class _MemberReader:
    """Remembers what it has read, so that a look at the first bytes needs no step back."""

    def __init__(
        self, tar: tarfile.TarFile, member: tarfile.TarInfo, stream: "_LimitedStream"
    ) -> None:
        self._tar, self._member, self._stream = tar, member, stream
        self._file: Any = None
        self._data = b""

    def read(self, count: int) -> bytes:
        self._stream.header_bytes_left = math.inf
        with _as_archive_errors():
            self._file = self._file or self._tar.extractfile(self._member)
            self._data += self._file.read(max(count - len(self._data), 0))
        return self._data[:count]


def _check_end(stream: "_LimitedStream") -> None:
    """`tarfile` takes a missing or broken header for the end, and would lose the rest unseen."""
    if stream.last != bytes(tarfile.BLOCKSIZE):
        raise damaged("it stops before the mark that ends a tar")
    stream.header_bytes_left = math.inf
    while rest := stream.read(_STEP):  # To the end, where the compression has its checksum.
        if rest.strip(b"\0"):
            raise damaged("more data follows its end")


@contextmanager
def _as_archive_errors() -> Iterator[None]:
    try:
        yield
    except (tarfile.TarError, EOFError, zlib.error, lzma.LZMAError, OSError) as error:
        raise damaged(error) from None
    except (ValueError, IndexError, OverflowError, RecursionError):
        raise damaged("an entry has a broken header") from None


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


class _LimitedStream:
    """Never goes back, which in a compressed file would mean starting again from the front."""

    def __init__(self, stream: BinaryIO, limits: Limits) -> None:
        self._stream, self._limits = stream, limits
        self._position = 0
        self.header_bytes_left: float = _HEADER_BYTES
        self.last = b""

    def tell(self) -> int:
        return self._position

    def seekable(self) -> bool:
        return True

    def seek(self, position: int) -> None:
        if position < self._position:
            raise damaged("its entries overlap")
        while self._position < position and self._advance(min(position - self._position, _STEP)):
            pass

    def read(self, count: int) -> bytes:
        self.header_bytes_left -= count
        if count < 0 or self.header_bytes_left < 0:
            raise damaged("an entry's header is too large")
        self.last = self._advance(count)
        return self.last

    def _advance(self, count: int) -> bytes:
        data = self._stream.read(count)
        self._position += len(data)
        self._limits.check(unpacked_bytes=self._position)
        return data


class _LimitedXzReader(io.RawIOBase):
    """`lzma.open` takes no limit on memory, and a stream may ask for a history of 4 GiB."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._unpacker = lzma.LZMADecompressor(memlimit=LZMA_MEMORY)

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
                self._unpacker = lzma.LZMADecompressor(memlimit=LZMA_MEMORY)
            elif self._unpacker.needs_input and not (packed := self._file.read(_STEP)):
                raise EOFError("the compressed data stops early")
            data = self._unpacker.decompress(packed, len(buffer))
        buffer[: len(data)] = data
        return len(data)
