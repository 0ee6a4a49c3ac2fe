"""Files that Pillow cannot read, through optional packages."""

import io

from ..extras import require
from .pictures import Picture, check_pixel_count, from_pillow


def decode_heic(data: bytes, max_pixels: int) -> Picture:
    pillow_heif = require("pillow_heif", extra="heic", purpose="Reading HEIC images")
    file = pillow_heif.open_heif(io.BytesIO(data))
    check_pixel_count(*file.size, max_pixels)
    image = file.to_pillow()
    image.info = {}  # libheif has turned the picture already.
    return from_pillow(image)
