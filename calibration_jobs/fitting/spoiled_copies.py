"""Spoiled copies of validation images, as a data set that is made while it is read.

Each of KINDS can go wrong between a scene and the network, at a strength from 0 to 1. The shift
benchmark judges with other kinds than these. Keep the two lists apart.
"""

import hashlib
import io
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import islice
from typing import NamedTuple, Self

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageFilter

from ...models.base.backbone import Bools, Floats, Ints, select
from ...models.base.errors import DataError, ImageError
from ...models.base.machine import available_cpus
from ...models.images.preprocessing import Preprocessing
from ..base.rows import LabelledRows
from ..data.dataset import Dataset, Item, LazyStrings
from .features import FeatureExtractor

_Spoil = Callable[[Floats, float, Generator], Floats]  # of an image in HWC, from 0 to 1

# Raise it when the same image and plan would give another copy.
_RECIPE_VERSION = 2
# Of the images that the fit runs anyway, which keeps it under twice the time.
_COPIES_SHARE = 0.6
_MIN_COPIES, _MAX_COPIES = 240, 4000
_MAX_THREADS = 8


class CopyPlan(NamedTuple):
    """A row a copy, in the order of the originals."""

    originals: Ints  # positions among the validation images
    kinds: Ints  # positions in KINDS
    strengths: Floats

    @classmethod
    def draw(cls, validation_images: int, fit_images: int) -> Self:
        count = int(
            np.clip(_COPIES_SHARE * (validation_images + fit_images), _MIN_COPIES, _MAX_COPIES)
        )
        return cls.of_size(count, validation_images)

    @classmethod
    def of_size(cls, count: int, validation_images: int) -> Self:
        """Originals, kinds and strengths are each used evenly."""
        rng = np.random.default_rng(0)
        originals = np.sort(np.resize(rng.permutation(validation_images), count))
        steps = rng.permutation(count)
        return cls(originals, steps % len(KINDS), (steps + 0.5) / count)


class Spoiled(NamedTuple):
    plan: CopyPlan
    examples: LabelledRows

    def of_originals(self, kept: Bools) -> "Spoiled":
        """The copies of the `kept` validation images, as if there were no others."""
        copies = kept[self.plan.originals]
        plan = select(self.plan, copies)
        renumbered = (np.cumsum(kept) - 1)[plan.originals]
        return Spoiled(plan._replace(originals=renumbered), self.examples.select(copies))


def run_spoiled(
    extractor: FeatureExtractor, source: Dataset, positions: Ints, labels: Ints, plan: CopyPlan
) -> Spoiled:
    """`positions` in `source` and `labels` are those of the validation images."""
    in_source = plan._replace(originals=positions[plan.originals])
    copies = SpoiledCopies(source, extractor.preprocessing, in_source)
    extracted = for_scaled_images(extractor).extract(copies)
    plan = select(plan, extracted.indices)
    return Spoiled(plan, extracted.examples(labels[plan.originals]))


def for_scaled_images(extractor: FeatureExtractor) -> FeatureExtractor:
    """For images that have the network's scale and channel order already."""
    return replace(extractor, preprocessing=preprocessing_of_copies(extractor.preprocessing))


def preprocessing_of_copies(given: Preprocessing) -> Preprocessing:
    channels = "gray" if given.channels == "gray" else "rgb"
    plain = Preprocessing(size=given.size, channels=channels, mean=given.mean, std=given.std)
    if given.resize == "letterbox":
        plain = plain.model_copy(update={"resize": "letterbox", "pad": given.pad})
    return plain


class SpoiledCopies(Dataset):
    def __init__(self, source: Dataset, preprocessing: Preprocessing, plan: CopyPlan) -> None:
        self._source, self._preprocessing, self._plan = source, preprocessing, plan
        self.path = f"Spoiled copies of {source.path}"
        self.names = LazyStrings(
            len(plan.kinds), lambda index: source.names[plan.originals.item(index)]
        )

    @property
    def fingerprint(self) -> str:
        settings = f"{_RECIPE_VERSION} {self._source.fingerprint} {self._preprocessing!r}"
        return hashlib.sha256(settings.encode() + np.array(self._plan).tobytes()).hexdigest()

    def items(self, start: int = 0) -> Iterator[Item]:
        originals = enumerate(self._source.items_at(self._plan.originals[start:].tolist()), start)
        threads = min(available_cpus(), _MAX_THREADS)
        with ThreadPoolExecutor(threads, "spoil") as pool:
            while some := list(islice(originals, 4 * threads)):
                yield from pool.map(self._copy, *zip(*some, strict=True))

    def item(self, index: int) -> Item:
        return self._copy(index, self._source.item(self._plan.originals.item(index)))

    def _copy(self, index: int, original: Item) -> Item:
        position, kind = self._plan.originals.item(index), self._plan.kinds.item(index)
        strength = self._plan.strengths.item(index)
        try:
            if isinstance(original, ImageError):
                raise original
            image = self._preprocessing.unpadded(original).transpose(1, 2, 0)
        except ImageError as error:
            raise DataError(
                f"{self._source.locate(position)} changed during the fit ({error}) "
                "Run it again on data that nothing else writes to."
            ) from None
        copy = spoil(image, list(KINDS)[kind], strength, np.random.default_rng(index))
        return copy[..., 0] if copy.shape[2] == 1 else copy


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
    colour = rng.random() * rng.uniform(0.7, 1, image.shape[2])
    covered[top : top + height, left : left + width] = colour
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


KINDS: dict[str, _Spoil] = {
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
