"""What the training images decide, where neither the user nor the network does."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ...models.base.errors import DataError, ImageError
from ...models.images.decoding import decode_image
from ..data import ClassList, Dataset, classes_from_data
from ..data.dataset import Item
from ..data.labels import class_labels, refuse_gap_words
from ..data.npz import NpzDataset

_SAMPLED_FILES = 32
# The built-in networks are made for small images.
_SIDES = (16, 64)


def infer_classes(dataset: Dataset) -> ClassList:
    refuse_gap_words([dataset])
    count = len(class_labels([dataset]))
    if isinstance(dataset, NpzDataset) and dataset.class_names:
        count = len(dataset.class_names)
    found = classes_from_data([dataset], count)
    if found is None or not count:
        raise DataError(f"The labels of {dataset.path} do not show its classes. Give --classes.")
    return found[0]


def infer_image_format(dataset: Dataset) -> dict[str, Any]:
    """The usual size of the images, within limits, and whether all of a sample are grey."""
    sizes, colour = [], False
    for item in _sample(dataset):
        try:
            if not isinstance(item, ImageError):
                image = decode_image(item)
                sizes.append(image.size[::-1])
                colour = colour or image.mode != "L"
        except ImageError:
            continue  # It is reported when all images are read.
    size = np.median(sizes, axis=0) if sizes else np.array(_SIDES[1:] * 2)
    size = np.maximum(size * min(1, _SIDES[1] / size.max()), _SIDES[0]).round().astype(int)
    return {"size": tuple(size.tolist()), "channels": "rgb" if colour or not sizes else "gray"}


def _sample(dataset: Dataset) -> Iterator[Item]:
    # All images of an .npz file have one form, and only the first is quick to reach.
    count = 1 if isinstance(dataset, NpzDataset) else min(len(dataset), _SAMPLED_FILES)
    return (dataset.item(int(index)) for index in np.linspace(0, len(dataset) - 1, count))
