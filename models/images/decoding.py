"""Image files, arrays and Pillow images of any mode or depth, read as an image viewer shows them.

Pillow reads most files. Those that it refuses, misreads or cuts to 8 bits go to optional packages.
Every decoder asks `_Limits` before it allocates pixels. A pixel's cost there is its decoder's
measured peak, rounded up: tests/models/images/test_memory.py measures the costliest kinds again.
"""

import contextlib
import io
import math
import struct
import warnings
import zlib
from collections.abc import Callable, Container
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError
from PIL.IcoImagePlugin import IcoFile
from PIL.TiffImagePlugin import TiffImageFile

from ..base.choices import MAX_PIXELS
from ..base.errors import ImageError, ImageTooLargeError, MissingExtraError, require
from ..io.files import REFUSALS, file_kind

_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

ImageInput = bytes | np.ndarray | Image.Image
# The (height, width) to which an upright picture of this width and height will be resized.
ResizedSize = Callable[[int, int], tuple[int, int]]
# Told a picture's width and height and the bytes that it needs. Returns once they are free.
Reserve = Callable[[int, int, int], None]

# Pillow is only ever offered these: some of its other plugins start outside programs.
_PILLOW_PLUGINS = {
    **{kind: kind.upper() for kind in ("JPEG", "PNG", "GIF", "WebP", "TIFF", "BMP", "ICO", "AVIF")},
    "JPEG 2000": "JPEG2000",
    "PNM": "PPM",
}

# For decoders that tell only the size before they allocate.
_BYTES_A_PIXEL = {
    "uint8": 13,
    "GIF": 16,
    "HEIC": 18,
    "WebP": 22,
    "HEIC with alpha": 24,
    "ICO": 24,
    "animated PNG": 24,
}
# What these decoders hold beside Pillow's image.
_DECODER_BYTES = {"AVIF": 16, "PPM": 7, "BMP": 2}

_JPEG_FRAMES = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_JPEG_SCAN = 0xDA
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

_TIFF_COLOUR_COUNTS = {"MINISWHITE": 1, "MINISBLACK": 1, "RGB": 3, "SEPARATED": 4}

_leading_filter: object = None


class HighDepthImage(NamedTuple):
    """A picture of more than 8 bits a sample, for which Pillow has no colour mode."""

    planes: list[Image.Image]  # grey, or red, green and blue, in mode F with the file's values
    white: float  # the value that a viewer shows as white

    def unit_planes(self, intensity_range: tuple[float, float] | None) -> list[Image.Image]:
        """The planes with the range, or else black to white, mapped to 0–1 and clipped."""
        low, high = intensity_range or (0.0, self.white)
        planes = []
        for plane in self.planes:
            values = np.asarray(plane)
            if intensity_range is None:
                self._check_displayable(values)
            planes.append(Image.fromarray(((values - low) / (high - low)).clip(0, 1)))
        return planes

    def to_8_bits(self) -> Image.Image:
        levels = [np.rint(np.asarray(plane) * 255) for plane in self.unit_planes(None)]
        bands = [Image.fromarray(band.astype(np.uint8)) for band in levels]
        return bands[0] if len(bands) == 1 else Image.merge("RGB", bands)

    def _check_displayable(self, values: np.ndarray) -> None:
        # Float images overshoot a little after filtering. More than that is another scale.
        low, high = values.min(), values.max()
        if low < -0.5 or high > self.white + 1:
            raise ImageError(
                f"The image has values from {low:g} to {high:g}, where 0 to {self.white:g} was "
                "expected. Rescale it, or fit with intensity_range in the --preprocess file."
            )


# Upright and opaque. A Pillow image here has mode L or RGB.
DecodedImage = Image.Image | HighDepthImage


def is_high_depth(image: Image.Image) -> bool:
    return image.mode in ("I", "F") or image.mode.startswith("I;16")


def from_pillow(image: Image.Image, orientation: int | None = None) -> DecodedImage:
    """The picture in a loaded image, which is left unchanged and may itself be returned."""
    picture = _deep_grey(image) if is_high_depth(image) else _opaque_8_bits(image)
    return upright(picture, exif_orientation(image) if orientation is None else orientation)


def from_samples(samples: np.ndarray, white: float | None = None) -> DecodedImage:
    """The picture in an HW or HWC array of grey or RGB, each with or without alpha."""
    samples = np.atleast_3d(samples)
    if samples.dtype == np.uint8:
        return _opaque_8_bits(
            Image.fromarray(samples[..., 0] if samples.shape[2] == 1 else samples)
        )
    white = white or white_level(samples.dtype)
    values = samples.astype(np.float32)
    if not np.isfinite(values).all():
        raise ImageError("The image has NaN or infinite values. Replace them with numbers.")
    if values.shape[2] in (2, 4):
        alpha = (values[..., -1:] / white).clip(0, 1)
        values = values[..., :-1] * alpha + white * (1 - alpha)
    return HighDepthImage([Image.fromarray(plane) for plane in values.transpose(2, 0, 1)], white)


def white_level(dtype: np.dtype) -> float:
    # Pillow holds 16-bit samples of some formats as 32-bit integers.
    return 1.0 if dtype.kind == "f" else 255.0 if dtype.itemsize == 1 else 65535.0


def exif_orientation(image: Image.Image) -> int:
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # A damaged block fails in many ways, and must not cost a good picture.
        return 1


def upright(picture: DecodedImage, orientation: int) -> DecodedImage:
    # Not ImageOps.exif_transpose: it writes the block again, which fails on damaged ones.
    turn = _UPRIGHT.get(orientation)
    if turn is None:
        return picture
    if isinstance(picture, HighDepthImage):
        return picture._replace(planes=[plane.transpose(turn) for plane in picture.planes])
    return picture.transpose(turn)


def _deep_grey(image: Image.Image) -> DecodedImage:
    samples = np.asarray(image)
    white = white_level(samples.dtype)
    tiff_tags = getattr(image, "tag_v2", {})
    if tiff_tags.get(ExifTags.Base.BitsPerSample) == (12,):
        white = 4095.0
    if tiff_tags.get(ExifTags.Base.PhotometricInterpretation) == 0:
        samples = white - samples  # "Zero is white", which Pillow undoes only up to 8 bits.
    if "transparency" in image.info:
        samples = np.where(samples == image.info["transparency"], white, samples)
    return from_samples(samples, white)


def _opaque_8_bits(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        mode = "LA" if image.mode == "La" else "RGBA"
        with_alpha = image if image.mode == mode else image.convert(mode)  # That would copy it.
        page = Image.new("RGB", image.size, "white")
        page.paste(with_alpha, mask=with_alpha)
        return page
    if image.mode in ("L", "RGB"):
        return image
    if image.mode == "CMYK" and image.info.get("icc_profile"):
        return _cmyk_to_rgb(image)
    return image.convert("L" if image.mode == "1" else "RGB")


def _cmyk_to_rgb(image: Image.Image) -> Image.Image:
    """Inks have no colour without their profile. RGB profiles are ignored, as in training."""
    from PIL import ImageCms

    try:
        profile, srgb = io.BytesIO(image.info["icc_profile"]), ImageCms.createProfile("sRGB")
        converted = ImageCms.profileToProfile(image, profile, srgb, outputMode="RGB")
    except ImageCms.PyCMSError:
        converted = None
    return converted or image.convert("RGB")


class Reduction(NamedTuple):
    size: tuple[int, int]  # the upright width and height at full size
    # The part of the reduced pixels that the picture covers: the last ones are only part full.
    box: tuple[float, float, float, float]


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
    limits = _Limits(max_pixels, reserve, len(image) if isinstance(image, bytes) else 0)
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
            return _load(image, limits, _pillow_cost(image)), None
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


def not_pixels(kind: str) -> str:
    """Why `kind`, such as "A tensor of float32", is refused."""
    return (
        f"{kind} has no fixed white level. The bundle resizes and normalises each image itself, "
        "so normalised values would be normalised twice, and get a wrong answer. Give the image "
        "as it was before ToTensor and Normalize: a file, a Pillow image, or pixels as uint8 "
        "(0-255) or uint16. Plain 0-1 values become those when multiplied by 255 and rounded."
    )


class _Limits(NamedTuple):
    max_pixels: int
    reserve: Reserve | None
    file_bytes: int

    def check_size(self, width: int, height: int) -> None:
        if width * height > self.max_pixels:
            raise ImageTooLargeError(
                f"The image has {width}x{height} pixels, more than the limit of "
                f"{self.max_pixels:,}. Scale it down first."
            )
        if width < 1 or height < 1:
            raise ImageError(f"The image is empty ({width}x{height} pixels). Export it again.")

    def admit(self, width: int, height: int, bytes_a_pixel: float) -> None:
        self.check_size(width, height)
        if self.reserve:
            # Some decoders copy the file, and some copy it twice.
            self.reserve(width, height, int(width * height * bytes_a_pixel) + 2 * self.file_bytes)


def _from_array(array: np.ndarray, limits: _Limits) -> DecodedImage:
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
    cost = _BYTES_A_PIXEL["uint8"] if array.dtype == np.uint8 else _array_cost(bands, 2)
    limits.admit(array.shape[1], array.shape[0], cost)
    return from_samples(array)


def _decode(data: bytes, kind: str, limits: _Limits, deep_colour: bool) -> DecodedImage:
    if kind == "PNG":
        return _decode_png(data, limits, deep_colour)
    if kind == "TIFF":
        return _decode_tiff(data, limits, deep_colour)
    if kind == "HEIC":
        return _decode_heic(data, limits)
    if kind == "JPEG 2000":
        return _decode_jpeg_2000(data, limits)
    if kind in ("ICO", "WebP", "GIF"):  # Pillow allocates their pixels as it opens them.
        limits.admit(*_size_in_header(data, kind), _BYTES_A_PIXEL[kind])
    image = _open(data, kind)
    return _load(image, limits, _pillow_cost(image))


def _size_in_header(data: bytes, kind: str) -> tuple[int, int]:
    if kind == "PNG":
        return struct.unpack_from(">II", data, data.index(b"IHDR") + 4)
    if kind == "GIF":
        width, height = struct.unpack_from("<HH", data, 6)
        return width or 1, height or 1
    return _icon_size(data) if kind == "ICO" else _webp_size(data)


def _icon_size(data: bytes) -> tuple[int, int]:
    """Of the picture that Pillow chooses, by that picture's own header."""
    content = data[IcoFile(io.BytesIO(data)).entry[0].offset :]
    if file_kind(content) == "PNG":
        is_animated = _is_animated_png(content)
        return _size_in_header(content, "PNG") if is_animated else _open(content, "PNG").size
    width, height = Image.open(io.BytesIO(content), formats=["DIB"]).size
    return width, height // 2  # The other half is its mask.


def _webp_size(data: bytes) -> tuple[int, int]:
    if data[12:16] == b"VP8X":
        return 1 + int.from_bytes(data[24:27], "little"), 1 + int.from_bytes(data[27:30], "little")
    if data[12:16] == b"VP8L":
        bits = int.from_bytes(data[21:25], "little")
        return 1 + (bits & 0x3FFF), 1 + (bits >> 14 & 0x3FFF)
    if data[12:16] != b"VP8 ":
        raise UnidentifiedImageError
    width, height = struct.unpack_from("<HH", data, 26)
    return width & 0x3FFF, height & 0x3FFF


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


def _load(image: Image.Image, limits: _Limits, bytes_a_pixel: float) -> DecodedImage:
    limits.admit(*image.size, bytes_a_pixel)
    image.load()
    return from_pillow(image)


def _silence_pillow() -> None:
    """Keep Pillow's remarks on metadata from being printed, or raised under -W error.

    catch_warnings is not thread-safe, so one lasting filter is set, and set anew only after
    other code has displaced it.
    """
    global _leading_filter
    if not warnings.filters or warnings.filters[0] is not _leading_filter:
        warnings.filterwarnings("ignore", module=r"PIL\.")
        _leading_filter = warnings.filters[0]


def _decode_jpeg(
    data: bytes, limits: _Limits, resized_size: ResizedSize | None
) -> tuple[DecodedImage, Reduction | None]:
    frame = _jpeg_segment(data, _JPEG_FRAMES)
    if frame and data[frame + 4] > 8:
        return _decode_deep_jpeg(data, frame, limits), None
    image = _open(data, "JPEG")
    width, height = image.size
    limits.check_size(width, height)
    orientation, reduction = exif_orientation(image), None
    if resized_size and frame and data[frame + 1] in _SCALABLE_FRAMES:
        reduction = _reduce_jpeg(image, orientation, resized_size)
    loaded_share = image.width * image.height / (width * height)
    cost = loaded_share * _pillow_cost(image, may_turn=orientation > 1)
    bands, scan = len(image.getbands()), _jpeg_segment(data, [_JPEG_SCAN])
    if image.info.get("progressive") or not scan or data[scan + 4] != bands:
        cost += 2 * bands  # With several scans, all coefficients are kept until the last.
    limits.admit(width, height, cost)
    image.load()
    return from_pillow(image, orientation), reduction


def _reduce_jpeg(
    image: Image.Image, orientation: int, resized_size: ResizedSize
) -> Reduction | None:
    """Have an opened JPEG load at a half, quarter or eighth, if that still covers the resize."""
    stored = image.size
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


def _decode_deep_jpeg(data: bytes, frame: int, limits: _Limits) -> DecodedImage:
    bits, height, width, bands = struct.unpack_from(">BHHB", data, frame + 4)
    limits.admit(width, height, _array_cost(bands, 2))
    if data.find(b"\xff\xd9", frame) < 0:  # libjpeg would pad it with grey.
        raise EOFError("no end marker")
    codecs = require("imagecodecs", extra="codecs", purpose=f"Reading a {bits}-bit JPEG")
    return from_samples(codecs.jpeg8_decode(data), white=2**bits - 1)


def _jpeg_segment(data: bytes, markers: Container[int]) -> int | None:
    """The offset of the main picture's, found by walking past metadata and thumbnails."""
    offset = 2
    while offset + 10 <= len(data) and data[offset] == 0xFF:
        if data[offset + 1] in markers:
            return offset
        offset += 2 + int.from_bytes(data[offset + 2 : offset + 4])
    return None


def _decode_png(data: bytes, limits: _Limits, deep_colour: bool) -> DecodedImage:
    if plain := small_plain_png(data, limits.max_pixels):
        return plain
    if _is_animated_png(data):
        limits.admit(*_size_in_header(data, "PNG"), _BYTES_A_PIXEL["animated PNG"])
    image, bits = _open(data, "PNG"), data[24]
    # Pillow brings the pixels to 8 bits, but not the colour that stands for transparent.
    key = image.info.get("transparency")
    if key and image.mode == "L" and key < 2**bits:
        image.info["transparency"] = key * 255 // (2**bits - 1)
    if key and image.mode == "RGB" and bits == 16:
        image.info["transparency"] = tuple(level >> 8 for level in key)
    keeps_depth = deep_colour and bits == 16 and not image.mode.startswith("I")
    cost = _array_cost(4, 2) if keeps_depth else _pillow_cost(image)
    picture = _load(image, limits, cost)
    if keeps_depth:
        codecs = require("imagecodecs", extra="codecs", purpose="Keeping a colour PNG's 16 bits")
        return upright(from_samples(codecs.png_decode(data)), exif_orientation(image))
    return picture


def _is_animated_png(png: bytes) -> bool:
    """Pillow may fill an animation's canvas as it opens it, so its size is read from the bytes."""
    return png.find(b"acTL", 0, png.find(b"IDAT")) >= 0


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


def _decode_jpeg_2000(data: bytes, limits: _Limits) -> DecodedImage:
    if b"\xff\xd9" not in data:
        raise EOFError("no end marker")
    image = _open(data, "JPEG 2000")
    # The decoder takes 7 bytes a sample and 512 a code block, whose size the style segment gives.
    style = data.find(b"\xff\x52", data.find(b"\xff\x4f\xff\x51"))
    block_samples = 16 << min(sum(data[style + 10 : style + 12]), 8)
    cost = (7 + 512 / block_samples) * len(image.getbands())
    return _load(image, limits, _pillow_cost(image, may_turn=False) + cost)


def _decode_heic(data: bytes, limits: _Limits) -> DecodedImage:
    pillow_heif = require("pillow_heif", extra="heic", purpose="Reading HEIC images")
    file = pillow_heif.open_heif(io.BytesIO(data))
    width, height = file.size
    limits.admit(width, height, _BYTES_A_PIXEL["HEIC with alpha" if file.has_alpha else "HEIC"])
    image = file.to_pillow()
    image.info = {}  # libheif has turned the picture already.
    return from_pillow(image)


def _decode_tiff(data: bytes, limits: _Limits, deep_colour: bool) -> DecodedImage:
    with contextlib.suppress(OSError, ValueError):  # The other decoder knows more layouts.
        image = _open(data, "TIFF")
        assert isinstance(image, TiffImageFile)
        if _pillow_suits_tiff(image, deep_colour):
            return _load(image, limits, _tiff_cost(image))
    return _decode_rare_tiff(data, limits)


def _pillow_suits_tiff(image: TiffImageFile, deep_colour: bool) -> bool:
    """False for the layouts that Pillow opens, and then scrambles or cuts to 8 bits."""
    tags = image.tag_v2
    is_interleaved = tags.get(ExifTags.Base.PlanarConfiguration, 1) == 1
    if max(tags.get(ExifTags.Base.BitsPerSample, (1,))) <= 8:
        return is_interleaved or image.mode != "LA"
    if image.mode in ("I", "F"):
        # libtiff swaps the bytes of compressed files, and Pillow swaps them back.
        return tags.prefix == b"II" or tags.get(ExifTags.Base.Compression, 1) == 1
    if image.mode.startswith("I;16"):
        return True
    return is_interleaved and not deep_colour


def _tiff_cost(image: TiffImageFile) -> float:
    names = ExifTags.Base.TileWidth, ExifTags.Base.TileLength, ExifTags.Base.RowsPerStrip
    across, down, rows = (n if isinstance(n := image.tag_v2.get(tag), int) else 0 for tag in names)
    # A tile or strip is decoded whole, at 9 bytes a pixel. A tile may be larger than the picture.
    part = across * down or image.width * min(rows or image.height, image.height)
    return _pillow_cost(image) + 9 * part / max(image.width * image.height, 1)


def _decode_rare_tiff(data: bytes, limits: _Limits) -> DecodedImage:
    purpose = "This TIFF is damaged or of a rare kind. Reading the rare kinds"
    require("imagecodecs", extra="codecs", purpose=purpose)
    tifffile = require("tifffile", extra="codecs", purpose=purpose)
    with tifffile.TiffFile(io.BytesIO(data)) as file:
        if not file.pages:
            raise EOFError("its directory is missing")
        page = file.pages.first
        limits.check_size(page.imagewidth, page.imagelength)
        limits.check_size(page.tilewidth or 1, page.tilelength or 1)
        parts = list(zip(page.dataoffsets, page.databytecounts, strict=True))
        is_whole = all(start and size and start + size <= len(data) for start, size in parts)
        if not is_whole or len(parts) < np.prod(page.chunked):  # tifffile would fill in zeros.
            raise EOFError("some of its pixels are missing")
        picture = _tiff_picture(page, limits)
        return upright(picture, page.tags.valueof(ExifTags.Base.Orientation, 1))


def _tiff_picture(page: Any, limits: _Limits) -> DecodedImage:
    model = getattr(page.photometric, "name", "unknown")
    colour_count = _TIFF_COLOUR_COUNTS.get(model, 0)
    extras = [getattr(extra, "name", "UNSPECIFIED") for extra in page.extrasamples]
    has_alpha = extras in (["ASSOCALPHA"], ["UNASSALPHA"])
    # A viewer may show one band of a multispectral file, but a network must not be fed it.
    spare_count = page.samplesperpixel - colour_count - has_alpha
    if not colour_count or page.imagedepth > 1 or not 0 <= spare_count <= (model == "RGB"):
        raise ImageError(
            f"This TIFF is not a grey, RGB or CMYK picture (colour model {model}, "
            f"{page.samplesperpixel} bands, depth {page.imagedepth}). "
            "Export the bands that the network was trained on as PNG."
        )
    width, height, bands = page.imagewidth, page.imagelength, page.samplesperpixel
    sample_bytes = getattr(page.dtype, "itemsize", 8)
    tile_bytes = page.tilewidth * page.tilelength * bands * sample_bytes
    cost = _array_cost(bands, sample_bytes) + 2 * tile_bytes / (width * height)
    limits.admit(width, height, cost)
    samples = page.asarray(maxworkers=1)
    if not samples.size:
        raise EOFError("it has no pixels that can be read")
    samples = np.atleast_3d(np.moveaxis(samples, 0, -1) if page.axes[0] == "S" else samples)
    is_packed = samples.dtype.kind in "ub" and page.bitspersample < 16
    white = 2.0**page.bitspersample - 1 if is_packed else white_level(samples.dtype)

    colours = samples[..., :colour_count].astype(np.float32)
    alpha = (samples[..., -1:] / np.float32(white)).clip(0, 1) if has_alpha else np.float32(1)
    if extras == ["ASSOCALPHA"]:
        colours /= np.maximum(alpha, 1e-6)
    if model == "MINISWHITE":
        colours = white - colours
    if model == "SEPARATED":
        colours = (white - colours[..., :3]) * (1 - colours[..., 3:] / white)
    colours = colours * alpha + white * (1 - alpha)
    if samples.dtype.itemsize == 1 and samples.dtype.kind != "i":
        return from_samples(np.rint(colours * (255 / white)).clip(0, 255).astype(np.uint8))
    return from_samples(colours, white)


def _pillow_cost(image: Image.Image, *, may_turn: bool = True) -> float:
    """Bytes a pixel for an opened image, with the copies that make it opaque and upright."""
    if is_high_depth(image):
        picture = 22
    elif image.has_transparency_data or image.mode not in ("1", "L", "RGB"):
        picture = 13
    else:
        picture = 9 if may_turn and image.mode == "RGB" else 4.5
    return picture + _DECODER_BYTES.get(image.format or "", 0)


def _array_cost(bands: int, sample_bytes: int) -> float:
    """Bytes a pixel for an array that is brought to a picture in float32."""
    return 12 + bands * (12 + 2 * sample_bytes)
