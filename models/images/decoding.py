"""Image files, arrays and Pillow images, read as an image viewer shows them.

Faster ways to decode the two most common kinds of file.
"""

import contextlib
import io
import math
import struct
import warnings
import zlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageFile, UnidentifiedImageError
from PIL.IcoImagePlugin import IcoFile
from PIL.TiffImagePlugin import TiffImageFile

from ..base.choices import MAX_PIXELS
from ..base.errors import ImageError, ImageTooLargeError, MissingExtraError
from ..io.files import REFUSALS, file_kind
from . import extra_decoders, memory
from .conversion import (
    DecodedImage,
    HighDepthImage,
    exif_orientation,
    from_pillow,
    from_samples,
    is_animated_png,
    jpeg_frame,
    png_size,
    upright,
    webp_size,
)
from .memory import DecodeLimits, Reserve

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


ImageInput = bytes | np.ndarray | Image.Image

# Pillow is only ever offered these: some of its other plugins start outside programs.
_PILLOW_PLUGINS = {
    **{kind: kind.upper() for kind in ("JPEG", "PNG", "GIF", "WebP", "TIFF", "BMP", "ICO", "AVIF")},
    "JPEG 2000": "JPEG2000",
    "PNM": "PPM",
}


def decode_image(data: ImageInput, *, max_pixels: int = MAX_PIXELS) -> Image.Image:
    """The first frame, upright and on white, in mode L or RGB. Raises only ImageError.

    Deeper images are scaled to 8 bits. To keep their depth, use `read_picture`.
    """
    picture, _ = read_picture(data, max_pixels=max_pixels)
    image = picture.to_8_bits() if isinstance(picture, HighDepthImage) else picture
    image.info = {}  # A stale orientation would turn the picture a second time.
    return image if type(image) is Image.Image else image.copy()


def read_picture(
    image: ImageInput,
    resized_size: ResizedSize | None = None,
    *,
    max_pixels: int = MAX_PIXELS,
    deep_colour: bool = False,
    reserve: Reserve | None = None,
) -> tuple[DecodedImage, Reduction | None]:
    """The picture at its own depth. Raises only ImageError.

    A JPEG file may be decoded no larger than `resized_size` needs. Pillow cuts colour files to
    8 bits, as it did in training; `deep_colour` avoids that.
    """
    limits = DecodeLimits(max_pixels, reserve, len(image) if isinstance(image, bytes) else 0)
    if isinstance(image, np.ndarray):
        return _from_array(image, limits), None
    if not isinstance(image, bytes | Image.Image):
        raise ImageError(
            f"A {type(image).__name__} is not an image. Give a file's bytes "
            "(Path(name).read_bytes()), a NumPy array or a Pillow image."
        )
    kind = file_kind(image) if isinstance(image, bytes) else "Pillow"
    if kind in REFUSALS:
        raise ImageError(REFUSALS[kind])
    _silence_pillow()
    try:
        if not isinstance(image, bytes):
            return _load(image, limits, memory.of_pillow(image)), None
        if kind == "JPEG":
            return _decode_jpeg(image, limits, resized_size)
        return _decode(image, kind, limits, deep_colour), None
    except ImageError:
        raise
    except MissingExtraError as error:
        raise ImageError(str(error)) from error
    except (Image.DecompressionBombError, MemoryError) as error:
        raise ImageTooLargeError(
            "The image has too many pixels to decode. Scale it down first."
        ) from error
    except Exception as error:  # Decoders raise nearly every built-in type on damaged input.
        detail = "unreadable header" if isinstance(error, UnidentifiedImageError) else error
        raise ImageError(
            f"The {kind} image is truncated or damaged ({str(detail).strip()}). "
            "Copy it again, or export it afresh as PNG or JPEG."
        ) from error


def _decode(data: bytes, kind: str, limits: DecodeLimits, deep_colour: bool) -> DecodedImage:
    if kind == "HEIC":
        return extra_decoders.decode_heic(data, limits)
    if kind == "TIFF":
        return _decode_tiff(data, limits, deep_colour)
    if kind == "PNG":
        return _decode_png(data, limits, deep_colour)
    if kind == "JPEG 2000" and b"\xff\xd9" not in data:
        raise EOFError("no end marker")
    if kind == "ICO":  # Pillow decodes an icon as it opens it, and its PNG may have any size.
        limits.admit(*_icon_size(data), memory.ICON)
    if kind == "WebP":  # Pillow clears two canvases as it opens it.
        limits.admit(*webp_size(data), memory.WEBP)
    if kind == "GIF":  # Pillow may fill an animation's canvas as it opens it.
        width, height = struct.unpack_from("<HH", data, 6)
        limits.admit(width or 1, height or 1, memory.GIF)
    image = _open(data, kind)
    if kind == "JPEG 2000":
        return _load(image, limits, memory.of_jpeg_2000(image, data))
    return _load(image, limits, memory.of_pillow(image))


def _icon_size(data: bytes) -> tuple[int, int]:
    """Of the picture that Pillow chooses, by that picture's own header."""
    content = data[IcoFile(io.BytesIO(data)).entry[0].offset :]
    if file_kind(content) == "PNG":
        return png_size(content) if is_animated_png(content) else _open(content, "PNG").size
    width, height = Image.open(io.BytesIO(content), formats=["DIB"]).size
    return width, height // 2  # The other half is its mask.


def _decode_jpeg(
    data: bytes, limits: DecodeLimits, resized_size: ResizedSize | None
) -> tuple[DecodedImage, Reduction | None]:
    if (frame := jpeg_frame(data)) and frame.bits > 8:
        return extra_decoders.decode_deep_jpeg(data, frame, limits), None
    image = _open(data, "JPEG")
    width, height = image.size
    limits.check_size(width, height)
    reduction = None if resized_size is None else reduce_jpeg(image, data, resized_size)
    orientation = exif_orientation(image)
    cost = memory.of_jpeg(image, data, width * height, turns=orientation > 1)
    limits.admit(width, height, cost)
    image.load()
    return from_pillow(image, orientation), reduction


def _decode_tiff(data: bytes, limits: DecodeLimits, deep_colour: bool) -> DecodedImage:
    with contextlib.suppress(OSError, ValueError):  # The other decoder knows more layouts.
        image = _open(data, "TIFF")
        assert isinstance(image, TiffImageFile)
        if extra_decoders.pillow_suits_tiff(image, deep_colour):
            return _load(image, limits, memory.of_tiff(image))
    return extra_decoders.decode_tiff(data, limits)


def _decode_png(data: bytes, limits: DecodeLimits, deep_colour: bool) -> DecodedImage:
    if plain := small_plain_png(data, limits.max_pixels):
        return plain
    if is_animated_png(data):
        limits.admit(*png_size(data), memory.ANIMATED_PNG)
    image, bits = _open(data, "PNG"), data[24]
    # Pillow brings the pixels to 8 bits, but not the colour that stands for transparent.
    key = image.info.get("transparency")
    if key and image.mode == "L" and key < 2**bits:
        image.info["transparency"] = key * 255 // (2**bits - 1)
    if key and image.mode == "RGB" and bits == 16:
        image.info["transparency"] = tuple(level >> 8 for level in key)
    keeps_depth = deep_colour and bits == 16 and not image.mode.startswith("I")
    cost = memory.of_samples(4, 2) if keeps_depth else memory.of_pillow(image)
    picture = _load(image, limits, cost)
    if keeps_depth:
        return upright(extra_decoders.decode_deep_png(data), exif_orientation(image))
    return picture


def _open(data: bytes, kind: str) -> Image.Image:
    stream = _StrictStream(data)
    stream.forbids_end = ImageFile.LOAD_TRUNCATED_IMAGES and kind == "ICO"
    image = Image.open(stream, formats=[_PILLOW_PLUGINS[kind]])
    stream.forbids_end = ImageFile.LOAD_TRUNCATED_IMAGES
    return image


class _StrictStream(io.BytesIO):
    """Stops Pillow from padding a truncated file, which training code often tells it to do."""

    forbids_end = False

    def read(self, size: int | None = -1, /) -> bytes:
        chunk = super().read(size)
        if self.forbids_end and size and not chunk:
            raise EOFError("it ends early")
        return chunk


def _load(image: Image.Image, limits: DecodeLimits, bytes_a_pixel: float) -> DecodedImage:
    limits.admit(*image.size, bytes_a_pixel)
    image.load()
    return from_pillow(image)


def not_pixels(kind: str) -> str:
    """Why `kind`, such as "A tensor of float32", is refused."""
    return (
        f"{kind} has no fixed white level. The bundle resizes and normalises each image itself, "
        "so normalised values would be normalised twice, and get a wrong answer. Give the image "
        "as it was before ToTensor and Normalize: a file, a Pillow image, or pixels as uint8 "
        "(0-255) or uint16. Plain 0-1 values become those when multiplied by 255 and rounded."
    )


def _from_array(array: np.ndarray, limits: DecodeLimits) -> DecodedImage:
    has_image_shape = array.ndim == 2 or (array.ndim == 3 and 1 <= array.shape[2] <= 4)
    has_levels = array.dtype.kind == "u" and array.dtype.itemsize <= 2
    # Before the shape: normalised floats come with their channels first, which is the lesser fault.
    if not has_levels and array.ndim in (2, 3):
        raise ImageError(not_pixels(f"An array of {array.dtype}"))
    if not has_image_shape:
        raise ImageError(
            f"An array of shape {array.shape} is not one image. "
            "Give (height, width) or (height, width, channels), with 1 to 4 channels."
        )
    bands = array.shape[2] if array.ndim == 3 else 1
    cost = memory.BYTE_ARRAY if array.dtype == np.uint8 else memory.of_samples(bands, 2)
    limits.admit(array.shape[1], array.shape[0], cost)
    return from_samples(array)


_leading_filter: object = None


def _silence_pillow() -> None:
    """Keep Pillow's remarks on metadata from being printed, or raised under -W error.

    catch_warnings is not thread-safe, so one lasting filter is set, and set anew only after
    other code has displaced it.
    """
    global _leading_filter
    if not warnings.filters or warnings.filters[0] is not _leading_filter:
        warnings.filterwarnings("ignore", module=r"PIL\.")
        _leading_filter = warnings.filters[0]
