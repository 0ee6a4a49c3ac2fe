"""Spoiled copies of validation images, as a data set that is made while it is read."""

import hashlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import islice
from typing import NamedTuple, Self

import numpy as np

from ...models.base.arrays import Bools, Floats, Ints
from ...models.base.errors import DataError, ImageError
from ...models.engines import available_cpus
from ...models.images.preprocessing import Preprocessing
from ..base.rows import LabelledRows
from ..data.dataset import Dataset, Item
from ..data.lazy_strings import LazyStrings
from .features import FeatureExtractor
from .spoiling import KINDS, spoil

# Raise it when the same image and plan would give another copy.
_RECIPE_VERSION = 2
# Of the images that the fit runs anyway, which keeps it under twice the time.
_SHARE = 0.6
_FEWEST, _MOST = 240, 4000
_MOST_THREADS = 8


class CopyPlan(NamedTuple):
    """A row a copy, in the order of the originals."""

    originals: Ints  # positions among the validation images
    kinds: Ints  # positions in KINDS
    strengths: Floats

    @classmethod
    def draw(cls, validation_images: int, fit_images: int) -> Self:
        count = int(np.clip(_SHARE * (validation_images + fit_images), _FEWEST, _MOST))
        return cls.of_size(count, validation_images)

    @classmethod
    def of_size(cls, count: int, validation_images: int) -> Self:
        """Originals, kinds and strengths are each used evenly."""
        rng = np.random.default_rng(0)
        originals = np.sort(np.resize(rng.permutation(validation_images), count))
        steps = rng.permutation(count)
        return cls(originals, steps % len(KINDS), (steps + 0.5) / count)

    def select(self, rows: Ints) -> Self:
        return type(self)(self.originals[rows], self.kinds[rows], self.strengths[rows])


class Spoiled(NamedTuple):
    plan: CopyPlan
    examples: LabelledRows

    def of_originals(self, kept: Bools) -> "Spoiled":
        """The copies of the `kept` validation images, as if there were no others."""
        copies = kept[self.plan.originals]
        plan = self.plan.select(np.flatnonzero(copies))
        renumbered = (np.cumsum(kept) - 1)[plan.originals]
        return Spoiled(plan._replace(originals=renumbered), self.examples.select(copies))


def run_spoiled(
    extractor: FeatureExtractor, source: Dataset, positions: Ints, labels: Ints, plan: CopyPlan
) -> Spoiled:
    """`positions` in `source` and `labels` are those of the validation images."""
    in_source = plan._replace(originals=positions[plan.originals])
    copies = SpoiledCopies(source, extractor.preprocessing, in_source)
    extracted = for_scaled_images(extractor).extract(copies)
    plan = plan.select(extracted.indices)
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
        threads = min(available_cpus(), _MOST_THREADS)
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
