"""What can go wrong between a scene and the network, each at a strength from 0 to 1.

The shift benchmark judges with other kinds than these. Keep the two lists apart.
"""

import io
from collections.abc import Callable

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageFilter

from ...models.base.arrays import Floats

Spoil = Callable[[Floats, float, Generator], Floats]  # of an image in HWC, from 0 to 1


def spoil(image: Floats, kind: str, strength: float, rng: Generator) -> np.ndarray:
    """In 8 bits, as a camera would deliver it."""
    return _levels(KINDS[kind](image, strength, rng))


def _blur(image: Floats, strength: float, _: Generator) -> Floats:
    radius = 0.05 * strength * min(image.shape[:2])
    return _pixels(_picture(image).filter(ImageFilter.GaussianBlur(radius)))


def _noise(image: Floats, strength: float, rng: Generator) -> Floats:
    return image + 0.3 * strength**1.5 * rng.standard_normal(image.shape, np.float32)


def _underexposure(image: Floats, strength: float, _: Generator) -> Floats:
    return image * 2 ** (-4.5 * strength)


def _overexposure(image: Floats, strength: float, _: Generator) -> Floats:
    return (image + 0.15 * strength) * 2 ** (2 * strength)


def _compression(image: Floats, strength: float, _: Generator) -> Floats:
    file = io.BytesIO()
    _picture(image).save(file, "JPEG", quality=round(1 + 30 * (1 - strength) ** 2))
    return _pixels(Image.open(file))


def _occlusion(image: Floats, strength: float, rng: Generator) -> Floats:
    sides = np.array(image.shape[:2])
    height, width = box = np.round(sides * (0.7 * strength) ** 0.5).astype(int)
    top, left = rng.integers(sides - box + 1)
    covered = image.copy()
    covered[top : top + height, left : left + width] = rng.random() * rng.uniform(
        0.7, 1, image.shape[2]
    )
    return covered


def _rotation(image: Floats, strength: float, rng: Generator) -> Floats:
    # Mirrored into the corners: black ones would give the turn away, which no real camera does.
    height, width = image.shape[:2]
    margin = int(np.hypot(height, width) - min(height, width)) // 2 + 1
    padded = np.pad(image, [(margin, margin), (margin, margin), (0, 0)], "symmetric")
    angle = 90 * strength * rng.choice([-1, 1])
    turned = _picture(padded).rotate(angle, Image.Resampling.BILINEAR)
    return _pixels(turned.crop((margin, margin, margin + width, margin + height)))


def _colour_cast(image: Floats, strength: float, rng: Generator) -> Floats:
    stops = rng.uniform(-1, 1, image.shape[2])
    return image * (2 ** (1.5 * strength * stops / np.abs(stops).max())).astype(np.float32)


def _zoom_in(image: Floats, strength: float, rng: Generator) -> Floats:
    """A crop from anywhere, down to a quarter of each side."""
    sides, share = np.array(image.shape[1::-1]), 4**-strength
    left, top = start = rng.random(2) * sides * (1 - share)
    right, bottom = np.minimum(start + share * sides, sides)
    box = left, top, right, bottom
    return _pixels(_picture(image).resize(sides.tolist(), Image.Resampling.BICUBIC, box))


def _zoom_out(image: Floats, strength: float, _: Generator) -> Floats:
    """Up to four times each side. Mirror images stand in for what lies around the scene."""
    sides = np.array(image.shape[1::-1])
    inner = np.ceil(sides / 4**strength).astype(int).tolist()
    small = _pixels(_picture(image).resize(inner, Image.Resampling.BICUBIC))
    across, down = sides - inner
    margins = [(each // 2, each - each // 2) for each in (down, across, 0)]
    return np.pad(small, margins, "symmetric")


def _levels(image: Floats) -> np.ndarray:
    return np.rint(255 * image.clip(0, 1)).astype(np.uint8)


def _picture(image: Floats) -> Image.Image:
    return Image.fromarray(_levels(image[..., 0] if image.shape[2] == 1 else image))


def _pixels(picture: Image.Image) -> Floats:
    return np.atleast_3d(np.asarray(picture, np.float32) / 255)


KINDS: dict[str, Spoil] = {
    "blur": _blur,
    "noise": _noise,
    "underexposure": _underexposure,
    "overexposure": _overexposure,
    "compression": _compression,
    "occlusion": _occlusion,
    "rotation": _rotation,
    "colour cast": _colour_cast,
    "zoom in": _zoom_in,
    "zoom out": _zoom_out,
}
