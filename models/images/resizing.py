"""Resizing that gives the same pixels as the libraries that networks are trained with.

Pillow does it, except in two cases. OpenCV's bilinear filter is computed here. And mid-sized photos
get Pillow's bicubic pixels sooner from matrix products: Pillow resizes across and then down, with
weights of 22 bits, and rounds to 8 bits after each pass. Those sums are exact in float64, in
whatever order BLAS adds them.
"""

from functools import lru_cache
from typing import Literal, NamedTuple

import numpy as np
from PIL import Image

from ..base.backbone import Floats

Filter = Literal["nearest", "bilinear", "bicubic", "lanczos", "box", "hamming", "opencv-bilinear"]

# Above this, only the part that survives the crop is computed.
_MAX_RESIZED_PIXELS = 4_000_000
# Below this, NumPy's calls cost more than they save. Above, the floats outgrow the caches.
_MATRIX_PIXELS = range(256 * 256, 640 * 480 + 1)
_MATRIX_LEAST_SIDE = 96
_MATRIX_BYTES_A_PIXEL = 64
_WEIGHT_STEPS = 2**22
# Makes `rint` round a half upward, and is too small to carry any other sum past a half.
_NUDGE = 1 + 2**-34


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
    if image.mode == "RGB" and matrices_suit(image.size, size, filter):
        return _resize_by_matrices(image, size, across, down, box)
    if box or image.size != size:
        image = image.resize(size, resample, box)
    if is_cropped:
        image = image.crop((left, top, right, bottom))
    return _as_array(image)


def resizing_bytes(width: int, height: int, side: int, filter: Filter, may_shrink: bool) -> int:
    """What `resize_window` takes beside the picture, either way up, to resize it to `side`.

    A picture that `may_shrink` is perhaps decoded at a reduced size. Sides count in a thin strip.
    """
    pixels, longer = width * height, max(width, height)
    row_pointers = 32 * longer
    if filter == "opencv-bilinear":
        return row_pointers + 7 * pixels  # for the picture as an array
    # The filter's weights, and the picture once only its rows are resized.
    by_pillow = row_pointers + 56 * (width + height) + 4 * side * longer
    pixels = min(pixels, _MATRIX_PIXELS[-1]) if may_shrink else pixels
    may_use_matrices = filter == "bicubic" and pixels in _MATRIX_PIXELS
    return max(by_pillow, _MATRIX_BYTES_A_PIXEL * pixels if may_use_matrices else 0)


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


def matrices_suit(size: tuple[int, int], resized: tuple[int, int], filter: str) -> bool:
    """For an RGB picture. Sizes are (width, height)."""
    narrower, lower = size[0] - resized[0], size[1] - resized[1]
    return (
        filter == "bicubic"
        and size[0] * size[1] in _MATRIX_PIXELS
        and min(resized) >= _MATRIX_LEAST_SIDE
        # Where the height shrinks far more than the width, Pillow 13 resizes down first.
        and 0 < lower < 2 * narrower
    )


class _Bands(NamedTuple):
    """One axis. Block b of the resized pixels is weights[b] @ line[first + b * step :][:taps]."""

    weights: Floats  # (blocks, pixels a block, taps); 0 where a tap lies outside the line
    first: int
    step: int


def _resize_by_matrices(
    image: Image.Image,
    size: tuple[int, int],
    columns: range,
    rows: range,
    box: tuple[float, float, float, float] | None,
) -> np.ndarray:
    """Those columns and rows of `image.resize(size, BICUBIC, box)`, as HWC."""
    width, height = image.size
    left, top, right, bottom = box or (0, 0, width, height)
    across = _bands(width, left, right, size[0], columns)
    down = _bands(height, top, bottom, size[1], rows)
    # One allocation, which malloc then keeps; several would be paged in anew for each picture.
    margin = max(width, height)
    picture = max(3 * width * height, 3 * len(columns) * _count(down))
    room = np.empty(picture + 3 * height * _count(across) + 4 * margin)
    first, second = room[: picture + 2 * margin], room[picture + 2 * margin :]

    planes = b"".join(image.tobytes("raw", band) for band in "RGB")
    first[margin : margin + len(planes)] = np.frombuffer(planes, np.uint8)
    # Each pass moves its axis from last to first: CHW, then WCH, then HWC.
    _resize_lines(first, 3 * height, width, across, second, margin)
    window = _resize_lines(second, 3 * len(columns), height, down, first, margin)
    return window[: len(rows)].astype(np.uint8).reshape(len(rows), len(columns), 3)


def _resize_lines(
    source: Floats, lines: int, length: int, bands: _Bands, target: Floats, margin: int
) -> Floats:
    """Gives (resized pixels, lines). The values in `source` and `target` begin at `margin`."""
    # Taps of weight 0 reach into the margins, where a leftover NaN would spoil the sum.
    source[:margin] = source[margin + lines * length :][:margin] = 0
    blocks, _, taps = bands.weights.shape
    strides = (8 * bands.step, 8, 8 * length)
    windows = np.ndarray((blocks, taps, lines), float, source, 8 * (margin + bands.first), strides)
    levels = target[margin:][: _count(bands) * lines]
    np.matmul(bands.weights, windows, out=levels.reshape(blocks, -1, lines))
    np.rint(levels, out=levels)
    return levels.clip(0.0, 255.0, out=levels).reshape(-1, lines)


def _count(bands: _Bands) -> int:
    return bands.weights.shape[0] * bands.weights.shape[1]


@lru_cache(256)
def _bands(length: int, start: float, stop: float, resized: int, kept: range) -> _Bands:
    scale = (stop - start) / resized
    stretch = max(scale, 1)
    # Blocks start a whole step apart, so their taps must also cover what that step is off by.
    block = min(8, 12, key=lambda n: n * scale + len(kept) * abs(scale - round(n * scale) / n))
    blocks, step = -(-len(kept) // block), round(block * scale)
    pixels = np.minimum(kept.start + np.arange(blocks * block), kept[-1]).reshape(blocks, block, 1)
    centres = start + (pixels + 0.5) * scale
    low = np.maximum((centres - 2 * stretch + 0.5).astype(int), 0)
    high = np.minimum((centres + 2 * stretch + 0.5).astype(int), length)
    starts = step * np.arange(blocks).reshape(blocks, 1, 1)
    first = int((low - starts).min())
    taps = starts + np.arange(first, (high - starts).max())
    weights = _cubic(np.abs((taps - centres + 0.5) * (1 / stretch)))
    weights *= (low <= taps) & (taps < high)
    weights /= weights.cumsum(axis=2)[..., -1:]  # `sum` would add in another order than Pillow.
    steps = np.trunc(weights * _WEIGHT_STEPS + np.copysign(0.5, weights))
    return _Bands(steps / _WEIGHT_STEPS * _NUDGE, first, step)


def _cubic(distance: Floats) -> Floats:
    """Keys' kernel with a = -0.5."""
    near = (1.5 * distance - 2.5) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * -0.5
    return np.where(distance < 1, near, far * (distance < 2))
