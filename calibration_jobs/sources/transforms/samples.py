"""A few real images, each with what the user's transform makes of it."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from ....models.base.errors import DataError, ImageError, SettingsError
from ....models.images.decoding import decode_image
from ....models.images.inputs import image_content
from ....models.images.preprocessing import Preprocessing
from ...data import Dataset
from ...data.in_memory.dataset import sample_positions
from ...data.in_memory.examples import Transformed
from ..torch_source import summary
from .reading import as_planes
from .steps import steps_of

# In levels of 0–255. Torch resizes tensors with other rounding and clipping than Pillow.
_MEAN_GAP, _COMMON_GAP = 1.0, 4.0


class Sample(NamedTuple):
    image: Any  # as the transform gets it
    output: Any


def own_samples(own: Transformed, title: str) -> list[Sample]:
    """What a data set itself gives, with all that its code does around the transform."""
    samples, failure = [], None
    for index in sample_positions(own.count):
        try:
            samples.append(Sample(_copied(own.before(index)), _copied(own.after(index))))
        except Exception as error:  # A damaged file is reported later, with the others.
            failure = error
    if failure and not samples:
        raise DataError(f"{title} fails with {summary(failure)}. Check that its items can be read.")
    return samples


def samples_through(transform: Any, dataset: Dataset) -> list[Sample]:
    """The transform is handed Pillow images or else uint8 tensors, whichever it takes."""
    pictures: list[Image.Image] = []
    for item in dataset.items_at(sample_positions(len(dataset))):
        with suppress(ImageError):
            pictures += [] if isinstance(item, ImageError) else [decode_image(item)]
    if not pictures:
        raise DataError(f"No image of {dataset.path} can be read, to check preprocess= on it.")
    modes = ("L", "RGB") if all(picture.mode == "L" for picture in pictures) else ("RGB",)
    forms: tuple[Callable[[Image.Image], Any], ...] = (lambda picture: picture, _as_tensor)
    failures = []
    for mode in modes:
        for form in forms:
            images = [form(picture.convert(mode)) for picture in pictures]
            try:
                return [Sample(image, _applied(transform, image)) for image in images]
            except Exception as error:
                failures.append(error)
    raise SettingsError(
        f"preprocess= fails on the images of {dataset.path} with {summary(failures[0])}. Give a "
        "transform that takes a Pillow image or a uint8 tensor."
    )


def disagreement(preprocessing: Preprocessing, samples: list[Sample]) -> str | None:
    """How serving's input to the network differs from the transform's, if it does."""
    mean, std = (np.reshape(each, (-1, 1, 1)) for each in (preprocessing.mean, preprocessing.std))
    for image, output in samples:
        theirs = as_planes(output)
        if theirs.shape != preprocessing.shape:
            return f"it gives an image of shape {theirs.shape}, and serving {preprocessing.shape}"
        is_normalised = isinstance(output, torch.Tensor) and output.is_floating_point()
        levels = 255 * (theirs * std + mean) if is_normalised else theirs
        gaps = np.abs(levels - 255 * preprocessing.scaled(_pixels(image)))
        if not (gaps.mean() <= _MEAN_GAP and np.quantile(gaps, 0.95) <= _COMMON_GAP):
            return f"an image's pixels differ by {gaps.mean():.1f} of 255 levels on average"
    return None


def _copied(image: Any) -> Any:
    """A data set may put its next image into the same object."""
    if isinstance(image, torch.Tensor):
        return image.clone()
    return image.copy() if isinstance(image, np.ndarray | Image.Image) else image


def _applied(transform: Any, image: Any) -> Any:
    for step in steps_of(transform):
        image = step(image)
    return image


def _as_tensor(picture: Image.Image) -> torch.Tensor:
    return torch.tensor(np.atleast_3d(np.asarray(picture))).permute(2, 0, 1)


def _pixels(image: Any) -> Any:
    """Without the file's orientation, which serving follows and a transform never sees."""
    if isinstance(image, Image.Image) and image.mode in ("L", "RGB"):
        return np.asarray(image)
    return image_content(image)
