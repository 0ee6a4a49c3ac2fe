"""One allowance of memory for all the pictures that are being decoded at once.

The most memory that decoding takes, in bytes a pixel, told from a file's header.

Each figure is a measured peak, rounded up. tests/models/images/test_memory.py holds them to that.
"""

import os
import threading
import traceback
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple, Self

from PIL import ExifTags, Image

from ..base.errors import ImageError, ImageTooLargeError
from ..base.machine import memory_limits
from .conversion import is_high_depth, jpeg_first_scan_bands

# Told a picture's width and height and the bytes that it needs. Returns once they are free.
Reserve = Callable[[int, int, int], None]

# Pillow allocates for these as it opens them, so only their size is known in time.
WEBP = 22
ICON = 24
ANIMATED_PNG = 24
GIF = 16

BYTE_ARRAY = 13

# What a decoder holds beside Pillow's image.
_DECODERS = {"AVIF": 16, "PPM": 7, "BMP": 2}
_TIFF_PART = 9
_JPEG_2000_SAMPLE = 7
_JPEG_2000_BLOCK = 512


class DecodeLimits(NamedTuple):
    """Every decoder asks here before it allocates pixels."""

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


def of_pillow(image: Image.Image, *, may_turn: bool = True) -> float:
    """For an opened image, with the copies that make it opaque and upright."""
    if is_high_depth(image):
        picture = 22
    elif image.has_transparency_data or image.mode not in ("1", "L", "RGB"):
        picture = 13
    else:
        picture = 9 if may_turn and image.mode == "RGB" else 4.5
    return picture + _DECODERS.get(image.format or "", 0)


def of_jpeg(image: Image.Image, data: bytes, full_pixels: int, *, turns: bool) -> float:
    """For each of the `full_pixels`, also where the image is set to load at a reduced size."""
    picture = of_pillow(image, may_turn=turns)
    bands = len(image.getbands())
    # With several scans, all coefficients are kept until the last.
    is_one_scan = not image.info.get("progressive") and jpeg_first_scan_bands(data) == bands
    return picture * image.width * image.height / full_pixels + (0 if is_one_scan else 2 * bands)


def of_jpeg_2000(image: Image.Image, data: bytes) -> float:
    style = data.find(b"\xff\x52", data.find(b"\xff\x4f\xff\x51"))
    block_samples = 16 << min(sum(data[style + 10 : style + 12]), 8)
    a_sample = _JPEG_2000_SAMPLE + _JPEG_2000_BLOCK / block_samples
    return of_pillow(image, may_turn=False) + a_sample * len(image.getbands())


def of_tiff(image: Image.Image) -> float:
    tags = getattr(image, "tag_v2", {})

    def number(tag: ExifTags.Base) -> int:
        return value if isinstance(value := tags.get(tag), int) else 0

    tile = number(ExifTags.Base.TileWidth) * number(ExifTags.Base.TileLength)
    strip = image.width * min(number(ExifTags.Base.RowsPerStrip) or image.height, image.height)
    # Each is decoded whole, and a tile may be larger than the picture.
    return of_pillow(image) + _TIFF_PART * (tile or strip) / max(image.width * image.height, 1)


def of_heic(has_alpha: bool) -> float:
    return 24 if has_alpha else 18


def of_samples(bands: int, sample_bytes: int) -> float:
    """For an array that is brought to a picture in float32."""
    return 12 + bands * (12 + 2 * sample_bytes)


# Enough for an upright JPEG of 24 megapixels.
_ORDINARY_BYTES = 128 * 2**20
_ASSUMED_MEMORY = 8 * 2**30  # where the system does not tell


class _Queue:
    """The claims of one kind: ordinary or large."""

    def __init__(self) -> None:
        self.held = 0
        self.waiting: deque[Claim] = deque()


class Budget:
    """First come, first served, but large pictures always leave room for an ordinary one."""

    def __init__(self, total: int, after_large: Callable[[], None] | None = None) -> None:
        """`after_large` runs on a large picture's thread, before the next one gets its memory."""
        self.total = total
        self._after_large = after_large
        self.ordinary = min(_ORDINARY_BYTES, total // 4)  # A picture that takes more is large.
        self.largest = total - self.ordinary
        self._changed = threading.Condition(threading.Lock())
        self._ordinary, self._large = _Queue(), _Queue()

    def acquire(self, claim: "Claim") -> None:
        queue = self._queue(claim)
        with self._changed:
            queue.waiting.append(claim)
            try:
                while queue.waiting[0] is not claim or not self._fits(claim):
                    self._changed.wait()
                queue.held += claim.size
            except BaseException:  # Ctrl-C
                claim.size = 0
                raise
            finally:
                queue.waiting.remove(claim)
                self._wake()

    def release(self, claim: "Claim") -> None:
        queue = self._queue(claim)
        if queue is self._large and self._after_large:
            self._after_large()
        with self._changed:
            queue.held -= claim.size
            self._wake()

    def _queue(self, claim: "Claim") -> _Queue:
        return self._large if claim.size > self.ordinary else self._ordinary

    def _fits(self, claim: "Claim") -> bool:
        ordinary, large = self._ordinary, self._large
        if claim.size > self.ordinary:
            return large.held + claim.size <= min(self.largest, self.total - ordinary.held)
        # Room is kept for the next large picture, or a stream of ordinary ones would starve it.
        kept = max(large.held, large.waiting[0].size if large.waiting else 0)
        return ordinary.held + claim.size + kept <= self.total

    def _wake(self) -> None:
        if self._ordinary.waiting or self._large.waiting:
            self._changed.notify_all()


class Claim:
    """One picture's share of a budget, which is given back when its `with` block ends."""

    def __init__(self, budget: Budget | None = None) -> None:
        self.budget = budget or default_budget()
        self.size = 0

    def reserve(self, size: int) -> None:
        """Wait for so many bytes in all. A picture too large for the budget gets all it can."""
        size = min(size, self.budget.largest)
        if size > self.size:
            self._release()  # Two that wait while they hold memory could wait for each other.
            self.size = size
            self.budget.acquire(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        while error is not None:  # Its frames hold the half-decoded picture.
            traceback.clear_frames(error.__traceback__)
            error = error.__cause__
        self._release()

    def _release(self) -> None:
        if self.size:
            self.budget.release(self)
            self.size = 0


@cache
def default_budget() -> Budget:
    return Budget(memory_limit() // 2)


def memory_limit(root: Path = Path("/")) -> int:
    """The machine's memory, or the tightest cgroup limit on this process if that is less."""
    limits = memory_limits(root)
    with suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    return min((limit for limit in limits if limit > 0), default=_ASSUMED_MEMORY)
