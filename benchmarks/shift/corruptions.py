"""ImageNet-C's corruptions of the test images. `fit` makes none of the kinds that judge it."""

import hashlib
from collections.abc import Iterator
from importlib.metadata import version
from itertools import islice

import numpy as np
from imagecorruptions import corrupt
from PIL import Image, ImageEnhance

from laplace_serve.calibration_jobs.data.dataset import Dataset, Item
from laplace_serve.calibration_jobs.fitting.features import FeatureExtractor, ImageFeatures
from laplace_serve.calibration_jobs.fitting.spoiled_copies import for_scaled_images
from laplace_serve.models.images.preprocessing import Preprocessing

from ..uncertainty.workloads import measure_set

JUDGES = (
    *("impulse_noise", "defocus_blur", "motion_blur", "snow", "frost"),
    *("fog", "contrast", "elastic_transform", "pixelate", "spatter"),
)
# The reason that each of these should get. ImageNet-C has no dark images, so Pillow makes them.
DARK = "dark"
RIGHT_REASONS = {
    DARK: "darker",
    "brightness": "brighter",
    "defocus_blur": "blurrier",
    "impulse_noise": "noisier",
}


def corrupted(
    extractor: FeatureExtractor, source: Dataset, count: int, kind: str, severity: int
) -> ImageFeatures:
    images = _Corrupted(source, extractor.preprocessing, count, kind, severity)
    return measure_set(for_scaled_images(extractor), images)


class _Corrupted(Dataset):
    """The first images of a set, corrupted at the network's size."""

    def __init__(
        self, source: Dataset, preprocessing: Preprocessing, count: int, kind: str, severity: int
    ) -> None:
        self._source, self._preprocessing = source, preprocessing
        self._kind, self._severity = kind, severity
        self.path, self.names = f"{kind} {severity}", source.names[:count]

    @property
    def fingerprint(self) -> str:
        parts = [self._source.fingerprint, self._preprocessing, self.path, len(self)]
        return hashlib.sha256(
            repr([*parts, version("imagecorruptions-imaug")]).encode()
        ).hexdigest()

    def items(self, start: int = 0) -> Iterator[Item]:
        originals = islice(self._source.items(start), len(self) - start)
        return (self._copy(index, each) for index, each in enumerate(originals, start))

    def item(self, index: int) -> Item:
        return self._copy(index, self._source.item(index))

    def _copy(self, index: int, original: Item) -> np.ndarray:
        scaled = self._preprocessing.scaled(original).transpose(1, 2, 0)
        image = np.ascontiguousarray(np.rint(255 * scaled), np.uint8)
        if self._kind == DARK:
            dimmed = ImageEnhance.Brightness(Image.fromarray(image)).enhance(0.65**self._severity)
            return np.asarray(dimmed)
        np.random.seed(index)  # noqa: NPY002 - the library draws from this generator
        return corrupt(image, corruption_name=self._kind, severity=self._severity)
