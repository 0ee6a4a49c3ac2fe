"""A bound on the pixels that are being decoded at once.

A file of 3 kB can hold 81 million pixels, so a picture is counted from its header, before any is
allocated. A pixel counts with the bytes that its decoder takes for it: a measured peak, rounded up.
tests/models/images/test_memory.py measures the costliest kinds again.
"""

import threading
import traceback
from collections.abc import Callable
from functools import cache
from typing import Self

from PIL import Image

from ..base.machine import memory_limit
from .conversion import is_high_depth

# Where only the size is known in time.
BYTES_A_PIXEL = {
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
# Enough for an upright JPEG of 24 megapixels.
_ORDINARY_BYTES = 128 * 2**20


def pillow_cost(image: Image.Image, *, may_turn: bool = True) -> float:
    """Bytes a pixel for an opened image, with the copies that make it opaque and upright."""
    if is_high_depth(image):
        picture = 22
    elif image.has_transparency_data or image.mode not in ("1", "L", "RGB"):
        picture = 13
    else:
        picture = 9 if may_turn and image.mode == "RGB" else 4.5
    return picture + _DECODER_BYTES.get(image.format or "", 0)


def array_cost(bands: int, sample_bytes: int) -> float:
    """Bytes a pixel for an array that is brought to a picture in float32."""
    return 12 + bands * (12 + 2 * sample_bytes)


class Budget:
    """First come, first served, but large pictures always leave room for an ordinary one."""

    def __init__(self, total: int, after_large: Callable[[], None] | None = None) -> None:
        """`after_large` runs on a large picture's thread, before the next one gets its memory."""
        self.total, self._after_large = total, after_large
        self.ordinary = min(_ORDINARY_BYTES, total // 4)  # A picture that takes more is large.
        self.largest = total - self.ordinary
        self._changed = threading.Condition(threading.Lock())
        self._claims: list[Claim] = []  # granted or waiting, the oldest first

    def acquire(self, claim: "Claim") -> None:
        with self._changed:
            self._claims.append(claim)
            self._changed.wait_for(lambda: self._fits(claim))

    def release(self, claim: "Claim") -> None:
        if claim.size > self.ordinary and self._after_large:
            self._after_large()
        with self._changed:
            self._claims.remove(claim)
            self._changed.notify_all()

    def _fits(self, claim: "Claim") -> bool:
        """Beside all older claims, so that no later one can starve it."""
        sizes = [each.size for each in self._claims[: self._claims.index(claim) + 1]]
        # What large pictures want beyond their share, they must wait for.
        excess = max(sum(size for size in sizes if size > self.ordinary) - self.largest, 0)
        if claim.size > self.ordinary and excess:
            return False
        return sum(sizes) - excess <= self.total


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
