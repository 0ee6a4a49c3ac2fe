"""Zip archives, an entry at a time.

`zipfile` cannot be used (measured with Python 3.11; each point has a test):

- It loads the whole directory before a limit can be checked: 16.5 MiB for 30,000 entries, against
  0.06 MiB here, and a job may have a million.
- It puts no bound on bzip2 or LZMA: the first KiB of a 179-byte archive took 141 MiB.
- It fails on the wrapped offsets that macOS writes past 4 GiB.
"""

import bz2
import io
import lzma
import stat
import struct
import zlib
from collections.abc import Iterator
from functools import partial
from typing import IO, Any, BinaryIO

from ..base.errors import ImageError
from .archive_entries import LZMA_MEMORY, ArchiveError, Entry, Limits, Place, damaged

_END = struct.Struct("<4sH4xHIIH")
_END_64 = struct.Struct("<4s28xQQQ20x")  # with the locator that follows it
_LISTING = struct.Struct("<4s4xHH4xIIIHHH4xII")
_LOCAL = struct.Struct("<4s22xHH")
_STORED, _DEFLATE, _BZIP2, _LZMA = 0, 8, 12, 14
_OTHER_METHODS = {9: "Deflate64", 93: "Zstandard", 95: "xz", 98: "PPMd"}
_ENCRYPTED, _UTF8 = 0x1, 0x800
_ZIP64_FIELD, _UNICODE_NAME_FIELD = 0x0001, 0x7075
_WRAP = 2**32
_STEP = 2**18


def zip_entries(file: BinaryIO, limits: Limits) -> Iterator[Entry]:
    position, end, shift = _find_directory(file, limits)
    # Past 4 GiB, macOS lets offsets wrap around instead of writing Zip64.
    wraps = shift > 0 and shift % _WRAP == 0
    unpacked = offset = 0
    while position < end:  # Not by the stated count, which macOS lets wrap too.
        file.seek(position)
        mark, flags, method, crc, packed_size, size, *lengths, mode, start = _read(file, _LISTING)
        if mark != b"PK\x01\x02":
            raise damaged("its list of files is broken")
        raw_name, fields = file.read(lengths[0]), _extra_fields(file.read(lengths[1]))
        position += _LISTING.size + sum(lengths)
        size, packed_size, start = _widened([size, packed_size, start], fields)
        offset = offset + (start - offset) % _WRAP if wraps else start + shift
        name = _name(raw_name, flags, fields)
        _check_readable(name, flags, method)
        unpacked += max(size, packed_size)
        limits.check(unpacked_bytes=unpacked)
        place = Place(method, crc, packed_size, size, offset)
        read = partial(zip_content, file, place)
        yield Entry(name, size, stat.S_ISLNK(mode >> 16), name.endswith("/"), read, place)


def _find_directory(file: BinaryIO, limits: Limits) -> tuple[int, int, int]:
    """Its start and end, and how far that start is from where the archive says it is."""
    tail_start = file.seek(max(file.seek(0, io.SEEK_END) - _END.size - 2**16, 0))
    tail = file.read()
    found = tail.rfind(b"PK\x05\x06", 0, len(tail) - _END.size + 4)
    if found < 0:
        raise damaged("the list of files that ends a zip is missing")
    end = tail_start + found
    _, disk, count, size, start, _ = _END.unpack_from(tail, found)
    if disk not in (0, 0xFFFF):
        raise ArchiveError("This is one part of a split zip. Pack the images as a single file.")
    if end >= _END_64.size:
        file.seek(end - _END_64.size)
        mark, *wide = _read(file, _END_64)
        if mark == b"PK\x06\x06":
            end, (count, size, start) = end - _END_64.size, wide
    limits.check(entries=count)
    shift = end - size - start
    # 4 is for the mark "PK00". With any other, this may be the list of a zip inside a cut one.
    if size > end or shift < 0 or shift % _WRAP not in (0, 4):
        raise damaged("its list of files is out of place")
    return end - size, end, shift


def _read(file: IO[bytes], layout: struct.Struct) -> tuple[Any, ...]:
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


def zip_content(file: IO[bytes], member: Place, count: int) -> bytes:
    count = min(count, member.size)
    try:
        file.seek(member.offset)
        mark, *lengths = _read(file, _LOCAL)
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
    unpacker = lzma.LZMADecompressor(lzma.FORMAT_ALONE, LZMA_MEMORY)
    unpacker.decompress(file.read(9)[4:] + b"\xff" * 8)
    return unpacker
