"""Files that Pillow refuses, misreads or cuts to 8 bits, read through optional packages."""

import io
from typing import Any

import numpy as np
from PIL import ExifTags
from PIL.TiffImagePlugin import TiffImageFile

from ..base.errors import ImageError, require
from . import memory
from .conversion import DecodedImage, JpegFrame, from_pillow, from_samples, upright, white_level
from .memory import DecodeLimits

_TIFF_COLOUR_COUNTS = {"MINISWHITE": 1, "MINISBLACK": 1, "RGB": 3, "SEPARATED": 4}


def decode_heic(data: bytes, limits: DecodeLimits) -> DecodedImage:
    pillow_heif = require("pillow_heif", extra="heic", purpose="Reading HEIC images")
    file = pillow_heif.open_heif(io.BytesIO(data))
    width, height = file.size
    limits.admit(width, height, memory.of_heic(file.has_alpha))
    image = file.to_pillow()
    image.info = {}  # libheif has turned the picture already.
    return from_pillow(image)


def decode_deep_png(data: bytes) -> DecodedImage:
    """The caller has checked the limits, and turns the picture."""
    codecs = require("imagecodecs", extra="codecs", purpose="Keeping a colour PNG's 16 bits")
    return from_samples(codecs.png_decode(data))


def decode_deep_jpeg(data: bytes, frame: JpegFrame, limits: DecodeLimits) -> DecodedImage:
    bands = data[frame.offset + 9]
    limits.admit(frame.width, frame.height, memory.of_samples(bands, 2))
    if data.find(b"\xff\xd9", frame.offset) < 0:  # libjpeg would pad it with grey.
        raise EOFError("no end marker")
    codecs = require("imagecodecs", extra="codecs", purpose=f"Reading a {frame.bits}-bit JPEG")
    return from_samples(codecs.jpeg8_decode(data), white=2**frame.bits - 1)


def decode_tiff(data: bytes, limits: DecodeLimits) -> DecodedImage:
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


def _tiff_picture(page: Any, limits: DecodeLimits) -> DecodedImage:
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
    cost = memory.of_samples(bands, sample_bytes) + 2 * tile_bytes / (width * height)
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


def pillow_suits_tiff(image: TiffImageFile, deep_colour: bool) -> bool:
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
