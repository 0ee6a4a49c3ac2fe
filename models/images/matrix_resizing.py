"""Pillow's bicubic resizing to the last bit, as matrix products, which BLAS does with SIMD.

Pillow resizes across and then down, with weights of 22 bits, and rounds to 8 bits after each pass.
Those sums are exact in float64, in whatever order BLAS adds them.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from PIL import Image

from ..base.arrays import Floats

# Below this, NumPy's calls cost more than they save. Above, the floats outgrow the caches.
_PIXELS = range(256 * 256, 640 * 480 + 1)
_LEAST_SIDE = 96
_BYTES_A_PIXEL = 64
_WEIGHT_STEPS = 2**22
# Makes `rint` round a half upward, and is too small to carry any other sum past a half.
_NUDGE = 1 + 2**-34


class _Bands(NamedTuple):
    """One axis. Block b of the resized pixels is weights[b] @ line[first + b * step :][:taps]."""

    weights: Floats  # (blocks, pixels a block, taps); 0 where a tap lies outside the line
    first: int
    step: int


def suits(size: tuple[int, int], resized: tuple[int, int], filter: str) -> bool:
    """For an RGB picture. Sizes are (width, height)."""
    narrower, lower = size[0] - resized[0], size[1] - resized[1]
    return (
        filter == "bicubic"
        and size[0] * size[1] in _PIXELS
        and min(resized) >= _LEAST_SIDE
        # Where the height shrinks far more than the width, Pillow 13 resizes down first.
        and 0 < lower < 2 * narrower
    )


def most_bytes(pixels: int, filter: str, may_shrink: bool) -> int:
    """What `resize` may take for a picture. One that `may_shrink` is decoded at a reduced size."""
    pixels = min(pixels, _PIXELS[-1]) if may_shrink else pixels
    return _BYTES_A_PIXEL * pixels if filter == "bicubic" and pixels in _PIXELS else 0


def resize(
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
