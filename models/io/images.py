"""Image files, arrays and Pillow images, read as an image viewer shows them."""

import contextlib
import io
import warnings

import numpy as np
from PIL import Image, ImageFile, UnidentifiedImageError
from PIL.IcoImagePlugin import IcoFile
from PIL.TiffImagePlugin import TiffImageFile

from ..errors import ImageError, ImageTooLargeError, MissingExtraError
from . import extra_decoders
from .pictures import (
    DeepPicture,
    Picture,
    check_pixel_count,
    exif_orientation,
    from_pillow,
    from_samples,
    upright,
)
from .shortcuts import Reduction, ResizedSize, reduce_jpeg, small_plain_png
from .signatures import REFUSALS, file_kind

ImageInput = bytes | np.ndarray | Image.Image

MAX_PIXELS = 120_000_000

# Some of these are only ever refused: listing them tells the user why they were left out.
IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".gif", ".webp", ".bmp", ".ico"}
    | {".tif", ".tiff", ".avif", ".heic", ".heif", ".hif", ".jp2", ".j2k"}
    | {".pbm", ".pgm", ".ppm", ".pnm", ".dcm", ".dicom", ".jxl"}
)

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
    picture = read_picture(data, max_pixels=max_pixels)
    image = picture.to_8_bits() if isinstance(picture, DeepPicture) else picture
    image.info = {}  # A stale orientation would turn the picture a second time.
    return image if type(image) is Image.Image else image.copy()


def read_picture(
    image: ImageInput, *, max_pixels: int = MAX_PIXELS, deep_colour: bool = False
) -> Picture:
    """The picture at its own depth. Raises only ImageError.

    Pillow cuts colour files to 8 bits, as it did in training; `deep_colour` avoids that.
    """
    return read_reduced(image, None, max_pixels=max_pixels, deep_colour=deep_colour)[0]


def read_reduced(
    image: ImageInput, resized_size: ResizedSize | None, *, max_pixels: int, deep_colour: bool
) -> tuple[Picture, Reduction | None]:
    """As `read_picture`, but a JPEG file may be decoded no larger than `resized_size` needs."""
    if isinstance(image, np.ndarray):
        return _from_array(image, max_pixels), None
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
            return _load(image, max_pixels), None
        if kind == "JPEG":
            return _decode_jpeg(image, max_pixels, resized_size)
        return _decode(image, kind, max_pixels, deep_colour), None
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


def _decode(data: bytes, kind: str, max_pixels: int, deep_colour: bool) -> Picture:
    if kind == "HEIC":
        return extra_decoders.decode_heic(data, max_pixels)
    if kind == "TIFF":
        return _decode_tiff(data, max_pixels, deep_colour)
    if kind == "PNG":
        return _decode_png(data, max_pixels, deep_colour)
    if kind == "JPEG 2000" and b"\xff\xd9" not in data:
        raise EOFError("no end marker")
    if kind == "ICO":  # Pillow decodes an icon as it opens it, and its PNG may have any size.
        check_pixel_count(*IcoFile(io.BytesIO(data)).frame(0).size, max_pixels)
    return _load(_open(data, kind), max_pixels)


def _decode_jpeg(
    data: bytes, max_pixels: int, resized_size: ResizedSize | None
) -> tuple[Picture, Reduction | None]:
    if (frame := extra_decoders.jpeg_frame(data)) and frame.bits > 8:
        return extra_decoders.decode_deep_jpeg(data, frame, max_pixels), None
    image = _open(data, "JPEG")
    check_pixel_count(*image.size, max_pixels)
    reduction = None if resized_size is None else reduce_jpeg(image, data, resized_size)
    return _load(image, max_pixels), reduction


def _decode_tiff(data: bytes, max_pixels: int, deep_colour: bool) -> Picture:
    with contextlib.suppress(OSError, ValueError):  # The other decoder knows more layouts.
        image = _open(data, "TIFF")
        assert isinstance(image, TiffImageFile)
        if extra_decoders.pillow_suits_tiff(image, deep_colour):
            return _load(image, max_pixels)
    return extra_decoders.decode_tiff(data, max_pixels)


def _decode_png(data: bytes, max_pixels: int, deep_colour: bool) -> Picture:
    if plain := small_plain_png(data, max_pixels):
        return plain
    image, bits = _open(data, "PNG"), data[24]
    # Pillow brings the pixels to 8 bits, but not the colour that stands for transparent.
    key = image.info.get("transparency")
    if key and image.mode == "L" and key < 2**bits:
        image.info["transparency"] = key * 255 // (2**bits - 1)
    if key and image.mode == "RGB" and bits == 16:
        image.info["transparency"] = tuple(level >> 8 for level in key)
    picture = _load(image, max_pixels)
    if deep_colour and bits == 16 and not isinstance(picture, DeepPicture):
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


def _load(image: Image.Image, max_pixels: int) -> Picture:
    check_pixel_count(*image.size, max_pixels)
    image.load()
    return from_pillow(image)


def _from_array(array: np.ndarray, max_pixels: int) -> Picture:
    has_image_shape = array.ndim == 2 or (array.ndim == 3 and 1 <= array.shape[2] <= 4)
    if not has_image_shape:
        raise ImageError(
            f"An array of shape {array.shape} is not one image. "
            "Give (height, width) or (height, width, channels), with 1 to 4 channels."
        )
    if array.dtype.kind != "u" or array.dtype.itemsize > 2:
        raise ImageError(
            f"An array of {array.dtype} has no fixed white level. "
            "Give the pixels as uint8 (0-255) or uint16, not normalised."
        )
    check_pixel_count(array.shape[1], array.shape[0], max_pixels)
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
