"""A kept image in a form that every browser shows, whatever its own format."""

import io

import numpy as np
from PIL import Image

from ....models.images.conversion import HighDepthImage
from ....models.images.decoding import read_picture
from ....models.images.memory import Budget, Claim

PREVIEW_TYPES = {"PNG": "image/png", "JPEG": "image/jpeg"}
_LONGEST_SIDE = 1280
_LOSSLESS_SIDE = 256  # A page enlarges such an image, and JPEG's blocks with it.


def preview(file: bytes, max_pixels: int, budget: Budget) -> tuple[bytes, str]:
    """The content and its media type. It is decoded as for scoring, within the same memory."""
    with Claim(budget) as claim:
        picture, _ = read_picture(
            file,
            lambda width, height: _fitted_size(height, width),  # It wants the height first.
            max_pixels=max_pixels,
            reserve=lambda width, height, size: claim.reserve(size + 4 * width * height),
        )
        image = _stretched(picture) if isinstance(picture, HighDepthImage) else picture
        image = image.resize(_fitted_size(*image.size), reducing_gap=2)
        del picture
    image.info = {}
    kind, content = "PNG" if max(image.size) <= _LOSSLESS_SIDE else "JPEG", io.BytesIO()
    image.save(content, kind, quality=90)
    return content.getvalue(), PREVIEW_TYPES[kind]


def _stretched(picture: HighDepthImage) -> Image.Image:
    """Its brightest value becomes white: 12 bits in a file of 16 would be all but black."""
    size = _fitted_size(*picture.planes[0].size)
    bands = [np.asarray(plane.resize(size, Image.Resampling.NEAREST)) for plane in picture.planes]
    levels = np.dstack(bands).astype(float)
    levels -= min(levels.min(), 0)
    levels *= 255 / (levels.max() or 1)
    pixels = np.rint(levels).astype(np.uint8)
    return Image.fromarray(pixels[..., 0] if len(bands) == 1 else pixels)


def _fitted_size(width: int, height: int) -> tuple[int, int]:
    scale = min(_LONGEST_SIDE / max(width, height), 1)
    return max(round(width * scale), 1), max(round(height * scale), 1)
