"""Resizing that gives the same pixels as the libraries that networks are trained with."""

from typing import Literal, NamedTuple

import numpy as np
from PIL import Image

from . import matrix_resizing

Filter = Literal["nearest", "bilinear", "bicubic", "lanczos", "box", "hamming", "opencv-bilinear"]

# Above this, only the part that survives the crop is computed.
_MAX_RESIZED_PIXELS = 4_000_000


class Span(NamedTuple):
    """What happens to one axis of an image on its way to the network."""

    resized: int  # its length after resizing
    offset: int  # where the network's input starts in that; negative where it is padded
    length: int  # the length of the network's input

    @property
    def kept(self) -> range:
        """The resized pixels that reach the network."""
        return range(max(self.offset, 0), min(self.offset + self.length, self.resized))

    @property
    def target(self) -> slice:
        """Where they lie in its input."""
        kept = self.kept
        return slice(kept.start - self.offset, kept.stop - self.offset)


def resize_window(
    image: Image.Image,
    rows: Span,
    columns: Span,
    filter: Filter,
    box: tuple[float, float, float, float] | None = None,
) -> np.ndarray:
    """The kept part of the resized image, as HWC in the image's own number type.

    With Pillow's filters, `box` may name a part of the image that stands for the whole.
    """
    if filter == "opencv-bilinear":
        return _opencv_bilinear(np.atleast_3d(np.asarray(image)), rows, columns)
    resample = Image.Resampling[filter.upper()]
    size = (columns.resized, rows.resized)
    across, down = columns.kept, rows.kept
    left, top, right, bottom = across.start, down.start, across.stop, down.stop
    is_cropped = (right - left, bottom - top) != size
    if is_cropped and size[0] * size[1] > _MAX_RESIZED_PIXELS:
        # A thin strip would grow to gigabytes. This way rounds a little differently.
        x, y, x_stop, y_stop = box or (0, 0, *image.size)
        box = (
            x + left * (x_stop - x) / size[0],
            y + top * (y_stop - y) / size[1],
            x + right * (x_stop - x) / size[0],
            y + bottom * (y_stop - y) / size[1],
        )
        return _as_array(image.resize((right - left, bottom - top), resample, box))
    if image.mode == "RGB" and matrix_resizing.suits(image.size, size, filter):
        return matrix_resizing.resize(image, size, across, down, box)
    if box or image.size != size:
        image = image.resize(size, resample, box)
    if is_cropped:
        image = image.crop((left, top, right, bottom))
    return _as_array(image)


def resizing_bytes(
    width: int, height: int, resized_width: int, filter: Filter, may_shrink: bool
) -> int:
    """The memory that `resize_window` takes beside the picture. Sides count in a thin strip."""
    row_pointers = 32 * height
    if filter == "opencv-bilinear":
        return row_pointers + 7 * width * height  # for the picture as an array
    # The filter's weights, and the picture once only its rows are resized.
    by_pillow = row_pointers + 56 * (width + height) + 4 * resized_width * height
    return max(by_pillow, matrix_resizing.most_bytes(width * height, filter, may_shrink))


def _as_array(image: Image.Image) -> np.ndarray:
    values = np.frombuffer(image.tobytes(), np.float32 if image.mode == "F" else np.uint8)
    return values.reshape(image.height, image.width, -1)


def _opencv_bilinear(pixels: np.ndarray, rows: Span, columns: Span) -> np.ndarray:
    """cv2.resize's INTER_LINEAR: two taps an axis, with no antialiasing."""
    y, down = _neighbours(pixels.shape[0], rows)
    x, across = _neighbours(pixels.shape[1], columns)
    across[(x < 0) | (x >= pixels.shape[1] - 1)] = 0
    above, below = (np.clip(y + step, 0, pixels.shape[0] - 1)[:, None] for step in (0, 1))
    left, right = (np.clip(x + step, 0, pixels.shape[1] - 1) for step in (0, 1))
    weights = [1 - across[:, None], across[:, None], 1 - down[:, None, None], down[:, None, None]]
    is_8_bit = pixels.dtype == np.uint8
    if is_8_bit:  # OpenCV's fixed-point arithmetic, down to where it drops bits.
        weights = [np.rint(weight * 2048).astype(np.int32) for weight in weights]
    upper = pixels[above, left] * weights[0] + pixels[above, right] * weights[1]
    lower = pixels[below, left] * weights[0] + pixels[below, right] * weights[1]
    if not is_8_bit:
        return upper * weights[2] + lower * weights[3]
    quarters = ((upper >> 4) * weights[2] >> 16) + ((lower >> 4) * weights[3] >> 16)
    return ((quarters + 2) >> 2).astype(np.uint8)


def _neighbours(source_length: int, span: Span) -> tuple[np.ndarray, np.ndarray]:
    """For each kept pixel, the source pixel before its centre and the weight of the next."""
    scale = 1 / (span.resized / source_length)
    centres = ((np.arange(span.kept.start, span.kept.stop) + 0.5) * scale - 0.5).astype(np.float32)
    before = np.floor(centres)
    return before.astype(np.intp), centres - before
