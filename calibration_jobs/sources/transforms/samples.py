"""A few real images, each with what the user's own code makes of it."""

import io
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from ....models.base.errors import DataError, ImageError, SettingsError
from ....models.images.conversion import exif_orientation
from ....models.images.decoding import decode_image, read_picture
from ....models.images.inputs import image_content, is_tensor
from ....models.images.preprocessing import Preprocessing
from ...data import Dataset
from ...data.in_memory.examples import OwnCode, sample_positions
from .reading import as_planes, is_float
from .steps import applied, steps_of

# In levels of 0–255. Torch resizes tensors with other rounding and clipping than Pillow.
_MEAN_GAP, _COMMON_GAP = 1.0, 4.0
_SEARCH_SECONDS = 2


class Sample(NamedTuple):
    stored: Any  # as a server would get it
    image: Any  # as the transform gets it, or None
    output: Any


def own_samples(own: OwnCode, title: str, *, transformed: bool = True) -> list[Sample] | None:
    """What a data set itself gives, or hands to its transform. None if that is random."""
    samples, failure = [], None
    give = own.after if transformed else own.before
    for index in dict.fromkeys(sample_positions(own.count) + _unusual_files(own)):
        try:
            stored: Any = image_content(own.stored(index))
            read_picture(stored)
            image, output = None, _copied(give(index))
            if not np.array_equal(_values(output), _values(give(index))):
                return None
            with suppress(Exception):  # Its code may need what the transform makes.
                image = _copied(own.before(index))
            samples.append(Sample(stored, image, output))
        except Exception as error:  # A damaged file is reported later, with the others.
            failure = error
    if failure and transformed and not samples:
        raise DataError(f"{title} fails with {failure!r:.300}. Check that its items can be read.")
    return samples if transformed else [each for each in samples if not is_float(each.output)]


def _unusual_files(own: OwnCode) -> list[int]:
    """One of each mode, orientation and transparency, since loaders differ on those."""
    kinds: dict[Any, int] = {}
    deadline = time.monotonic() + _SEARCH_SECONDS
    for index in np.random.default_rng(0).permutation(own.count).tolist():
        with suppress(Exception):  # A damaged file is reported later, with the others.
            file = own.stored(index)
            with Image.open(io.BytesIO(file) if isinstance(file, bytes) else file) as image:
                shows_through = image.has_transparency_data and (
                    np.asarray(image.convert("RGBA"))[..., 3].mean() < 255 - _MEAN_GAP
                )
                kinds.setdefault((image.mode, exif_orientation(image), shows_through), index)
        if time.monotonic() > deadline:
            break
    return list(kinds.values())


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
            try:
                images = [form(picture.convert(mode)) for picture in pictures]
                outputs = [_through(transform, image) for image in images]
                return list(map(Sample, pictures, images, outputs))
            except Exception as error:
                failures.append(error)
    raise SettingsError(
        f"preprocess= fails on the images of {dataset.path} with {failures[0]!r:.300}. Give a "
        "transform that takes a Pillow image or a uint8 tensor."
    )


def own_input(preprocessing: Preprocessing, sample: Sample) -> np.ndarray:
    """What the user's code gives the network, in 0–1. Serving finishes what is still a picture."""
    if is_float(sample.output):
        planes = as_planes(sample.output)
        if planes.shape != preprocessing.shape:
            return planes
        mean, std = (np.reshape(x, (-1, 1, 1)) for x in (preprocessing.mean, preprocessing.std))
        return planes * std + mean
    picture: Any = image_content(sample.output)
    readings: list[np.ndarray] = [preprocessing.scaled(picture)]
    if preprocessing.channels == "bgr":  # It may be in the network's order already.
        readings.append(readings[0][::-1])
    if not isinstance(picture, bytes) and as_planes(picture).shape == preprocessing.shape:
        readings.append(as_planes(picture) / 255)  # or resized already
    served = preprocessing.scaled(sample.stored)
    return min(readings, key=lambda each: np.abs(each - served).mean())


def disagreement(preprocessing: Preprocessing, samples: list[Sample]) -> str | None:
    """How serving's input to the network differs from that of the user's code, if it does."""
    for sample in samples:
        try:
            theirs, served = own_input(preprocessing, sample), preprocessing.scaled(sample.stored)
        except (ImageError, TypeError, ValueError):
            return f"it gives a {type(sample.output).__name__} that is not one image"
        if theirs.shape != served.shape:
            return f"it gives an image of shape {theirs.shape}, and serving {served.shape}"
        if not _is_close(theirs, served):
            gap = 255 * np.abs(theirs - served).mean()
            cause = _cause(sample, theirs, served)
            return f"an image's pixels differ by {gap:.1f} of 255 levels on average{cause}"
    return None


def swaps_channels(preprocessing: Preprocessing, samples: list[Sample]) -> bool:
    """Whether only the other order of the channels gives what the user's code gives."""
    swapped = preprocessing.model_copy(update={"channels": "bgr"})
    is_wrong = preprocessing.channels == "rgb" and disagreement(preprocessing, samples)
    return bool(is_wrong) and not disagreement(swapped, samples)


def _is_close(theirs: np.ndarray, served: np.ndarray) -> bool:
    gaps = 255 * np.abs(theirs - served)
    return bool(gaps.mean() <= _MEAN_GAP and np.quantile(gaps, 0.95) <= _COMMON_GAP)


def _cause(sample: Sample, theirs: np.ndarray, served: np.ndarray) -> str:
    if _is_close(theirs[::-1], served):
        return ", since red and blue are swapped (`channels` in a settings file sets their order)"
    with suppress(Exception):
        loaded: Any = image_content(sample.image)
        loaded = np.asarray(loaded) if isinstance(loaded, Image.Image) else loaded
        pictures = (decode_image(each).convert("RGB") for each in (loaded, sample.stored))
        if not _is_close(*(as_planes(each) / 255 for each in pictures)):
            return (
                ", and already before the transform: the data set changes the stored image, or "
                "passes over its EXIF orientation or transparency, which serving shows upright and "
                "on white"
            )
    return ""


def _values(image: Any) -> np.ndarray:
    return as_planes(image) if is_tensor(image) else np.asarray(image)


def _copied(image: Any) -> Any:
    """A data set may put its next image into the same object."""
    if is_tensor(image):
        return image.clone()
    return image.copy() if isinstance(image, np.ndarray | Image.Image) else image


def _through(transform: Any, image: Any) -> Any:
    for step in steps_of(transform):
        image = applied(step, image)
    return image


def _as_tensor(picture: Image.Image) -> Any:
    import torch

    return torch.tensor(np.atleast_3d(np.asarray(picture))).permute(2, 0, 1)
