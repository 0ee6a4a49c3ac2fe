"""Examples in memory, as a data set."""

import copy
import hashlib
import pickle
from functools import cached_property
from typing import Any

import numpy as np
from PIL import Image

from ....models.base.errors import DataError, ImageError
from ....models.images.decoding import read_picture
from ....models.images.inputs import image_content
from ...base.progress import progress
from ..dataset import Item
from ..lazy_strings import LazyStrings
from ..numbered import UNLABELLED, NumberedDataset
from .examples import Examples, plain_label, sample_positions


class MemoryDataset(NumberedDataset):
    """Lives for one job, since what it wraps may change before the next."""

    def __init__(self, title: str, examples: Examples) -> None:
        self.path, self._examples = title, examples
        self.names = LazyStrings(examples.count, examples.name)
        self.class_names, self.own_code = examples.classes, examples.own_code
        if not examples.count:
            raise DataError(f"{title} is empty. Give it with images.")
        self._check_samples()

    @property
    def fingerprint(self) -> str:
        """Of every pixel. Nothing else about an object shows that it was changed in place."""
        return self._scanned[0]

    def item(self, index: int) -> Item:
        return self._read(index)[0]

    def read_labels(self) -> None:
        labels = self._scanned[1]
        known = next((label for label in labels if label is not None), None)
        if known is None:
            return
        gap = "" if isinstance(known, str | bytes) else UNLABELLED
        try:
            rows = [np.ravel(gap if label is None else label) for label in labels]
            self._take_labels(np.array(rows))
        except (ValueError, TypeError):
            raise DataError(
                f"The labels of {self.path} differ in kind or length. Give one whole number or "
                "one name for each image."
            ) from None

    @cached_property
    def _scanned(self) -> tuple[str, list[Any]]:
        """The hash and the labels in one pass, since a torch data set decodes to give a label."""
        digest, labels = hashlib.sha256(), []
        with progress(f"Reading {self.path}", len(self)) as advance:
            for index in range(len(self)):
                image, label = self._read(index, labelled=True)
                # A pickle has the shape, type, palette and orientation too. It is never loaded.
                digest.update(pickle.dumps(image))
                # The next example may be written into the same object.
                labels.append(copy.copy(label))
                advance(1)
        return digest.hexdigest(), labels

    def _read(self, index: int, labelled: bool = False) -> tuple[Item, Any]:
        try:
            image, label = self._examples.read(index)
            if isinstance(image, Image.Image):
                image.load()
            content = image_content(image)
            label = plain_label(label) if labelled else None
        except Exception as error:  # the user's code may raise anything
            return ImageError(f"Reading it failed with {type(error).__name__}: {error}"), None
        if not isinstance(content, bytes | np.ndarray | Image.Image | ImageError):
            kind = type(content).__name__
            content = ImageError(f"A {kind} is not an image. Give Pillow images, pixels or paths.")
        return content, label

    def _check_samples(self) -> None:
        """Refuse at once what would otherwise fail for each image in turn."""
        faults = []
        for index in sample_positions(len(self)):
            image = self.item(index)
            try:
                if isinstance(image, ImageError):
                    raise image
                read_picture(image)
            except ImageError as error:
                faults.append(str(error))
                continue
            if not _are_equal(image, self.item(index)):
                raise DataError(
                    f"{self.locate(index)} is another image each time it is read. Give the data "
                    "without random augmentation, as the server will get its images."
                )
        if len(faults) == len(sample_positions(len(self))):
            raise DataError(f"The images of {self.path} cannot be used. {faults[0]}")


def _are_equal(first: Item, second: Item) -> bool:
    if isinstance(first, bytes):
        return isinstance(second, bytes) and first == second
    return np.array_equal(np.asarray(first), np.asarray(second))
