"""Header fields that Pillow does not tell, or tells only after it has allocated pixels."""

import struct
from collections.abc import Container
from typing import NamedTuple

from PIL import UnidentifiedImageError

_JPEG_FRAME_MARKERS = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_JPEG_SCAN_MARKER = 0xDA


class JpegFrame(NamedTuple):
    offset: int
    bits: int
    height: int
    width: int


def jpeg_frame(data: bytes) -> JpegFrame | None:
    if (offset := _jpeg_segment(data, _JPEG_FRAME_MARKERS)) is None:
        return None
    return JpegFrame(offset, *struct.unpack_from(">BHH", data, offset + 4))


def jpeg_first_scan_bands(data: bytes) -> int | None:
    offset = _jpeg_segment(data, [_JPEG_SCAN_MARKER])
    return None if offset is None else data[offset + 4]


def _jpeg_segment(data: bytes, markers: Container[int]) -> int | None:
    """Of the main picture, found by walking past metadata and thumbnails."""
    offset = 2
    while offset + 10 <= len(data) and data[offset] == 0xFF:
        if data[offset + 1] in markers:
            return offset
        offset += 2 + int.from_bytes(data[offset + 2 : offset + 4])
    return None


def webp_size(data: bytes) -> tuple[int, int]:
    if data[12:16] == b"VP8X":
        return 1 + int.from_bytes(data[24:27], "little"), 1 + int.from_bytes(data[27:30], "little")
    if data[12:16] == b"VP8L":
        bits = int.from_bytes(data[21:25], "little")
        return 1 + (bits & 0x3FFF), 1 + (bits >> 14 & 0x3FFF)
    if data[12:16] != b"VP8 ":
        raise UnidentifiedImageError
    width, height = struct.unpack_from("<HH", data, 26)
    return width & 0x3FFF, height & 0x3FFF


def is_animated_png(png: bytes) -> bool:
    """Pillow may fill an animation's canvas as it opens it, so its size is read from the bytes."""
    return png.find(b"acTL", 0, png.find(b"IDAT")) >= 0


def png_size(data: bytes) -> tuple[int, int]:
    return struct.unpack_from(">II", data, data.index(b"IHDR") + 4)
