"""Faster ways to decode the two most common kinds of file."""

import math
import struct
import zlib
from collections.abc import Callable
from typing import NamedTuple

from PIL import Image

from .conversion import exif_orientation
from .headers import jpeg_frame

# The (height, width) to which an upright picture of this width and height will be resized.
ResizedSize = Callable[[int, int], tuple[int, int]]

# Baseline, extended and progressive. A lossless file has no frequencies to leave out.
_SCALABLE_FRAMES = b"\xc0\xc1\xc2"
# The decoder's own averaging is coarse, so the resize filter is left some pixels to work on.
# Stored bundles rely on this number.
_HEADROOM = 4 / 3
# By EXIF orientation: where the stored right and bottom edges end up.
_RIGHT_EDGE_GOES = {2: "left", 3: "left", 5: "bottom", 6: "bottom", 7: "top", 8: "top"}
_BOTTOM_EDGE_GOES = {3: "top", 4: "top", 5: "right", 6: "left", 7: "left", 8: "right"}

_PNG_START = b"\x89PNG\r\n\x1a\n\0\0\0\x0dIHDR"
_PNG_END = b"\0\0\0\0IEND\xaeB`\x82"
_PNG_MODES = {b"\x08\0\0\0\0": "L", b"\x08\x02\0\0\0": "RGB"}  # 8 bits, and not interlaced
_SMALL_PNG_PIXELS = 512 * 512


class Reduction(NamedTuple):
    size: tuple[int, int]  # the upright width and height at full size
    # The part of the reduced pixels that the picture covers: the last ones are only part full.
    box: tuple[float, float, float, float]


def reduce_jpeg(image: Image.Image, data: bytes, resized_size: ResizedSize) -> Reduction | None:
    """Have an opened JPEG load at a half, quarter or eighth, if that still covers the resize."""
    frame = jpeg_frame(data)
    if frame is None or data[frame.offset + 1] not in _SCALABLE_FRAMES:
        return None
    orientation, stored = exif_orientation(image), image.size
    turn = slice(None, None, -1 if 5 <= orientation <= 8 else 1)
    width, height = stored[turn]
    needed = resized_size(width, height)[::-1][turn]
    least_width, least_height = (math.ceil(_HEADROOM * side) for side in needed)
    draft = image.draft(None, (least_width, least_height))
    if draft is None or image.size == stored:
        return None
    spare = {
        _RIGHT_EDGE_GOES.get(orientation, "right"): image.width - draft[1][2],
        _BOTTOM_EDGE_GOES.get(orientation, "bottom"): image.height - draft[1][3],
    }
    left, top, right, bottom = (spare.get(edge, 0) for edge in ("left", "top", "right", "bottom"))
    across, down = image.size[turn]
    return Reduction((width, height), (left, top, across - right, down - bottom))


def is_rgb_png(data: bytes, width: int, height: int) -> bool:
    return data.startswith(_PNG_START + struct.pack(">IIBB", width, height, 8, 2))


def small_plain_png(data: bytes, max_pixels: int) -> Image.Image | None:
    """A grey or RGB PNG with nothing but its pixels, or None for any other or a damaged one.

    At 32 px, Pillow takes longer to find its way through the file than to decode it.
    """
    mode = _PNG_MODES.get(data[24:29])
    if not (mode and data.startswith(_PNG_START) and data[37:41] == b"IDAT"):
        return None
    width, height, checksum, length = struct.unpack_from(">II5xII", data, 16)
    if (
        not 0 < width * height <= min(max_pixels, _SMALL_PNG_PIXELS)
        or checksum != zlib.crc32(data[12:29])
        or data[45 + length :] != _PNG_END
    ):
        return None
    try:
        return Image.frombytes(mode, (width, height), data[41 : 41 + length], "zip", mode)
    except ValueError:
        return None
