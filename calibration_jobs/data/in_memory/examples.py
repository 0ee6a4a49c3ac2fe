"""What each kind of data in memory is brought to."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

_SAMPLES = 16
_IMAGE_KEYS = ("image", "img", "pixel_values")
_LABEL_KEYS = ("label", "labels", "target")
_ROW_KEYS = ("id", "idx", "index")


@dataclass(frozen=True)
class OwnCode:
    """The way of an image through a data set's own code, which a bundle is held to."""

    transforms: list[Any]
    count: int
    stored: Callable[[int], Any]  # the file or the raw image, as a server would get it
    before: Callable[[int], Any]  # as the transform gets it
    after: Callable[[int], Any]  # as the data set gives it


@dataclass(frozen=True)
class Examples:
    count: int
    # An image as it is stored, and its label or None. A costly label comes as a function.
    read: Callable[[int], tuple[Any, Any]]
    classes: tuple[str, ...] | None = None
    name: Callable[[int], str] = str
    own_code: tuple[OwnCode, ...] = ()


def sample_positions(count: int) -> list[int]:
    """A few, spread from the first to the last."""
    return np.linspace(0, count - 1, min(count, _SAMPLES)).astype(int).tolist()


def plain_label(label: Any) -> Any:
    label = label() if callable(label) else label
    return label.tolist() if hasattr(label, "tolist") else label


def pair(example: Any, first: str = "image") -> tuple[Any, Any]:
    """The image and the label of an item. `first` is the key that its image is looked for under."""
    if isinstance(example, Mapping):
        image = next((example[key] for key in (first, *_IMAGE_KEYS) if key in example), None)
        if image is None:
            raise KeyError(f"it has none of {', '.join(_IMAGE_KEYS)}")
        whole = [
            key
            for key, value in example.items()
            if not getattr(value, "ndim", 0) and isinstance(plain_label(value), int)
        ]
        keys = [key for key in _LABEL_KEYS if key in example] or only_label(whole)
        return image, example[keys[0]] if keys else None
    if isinstance(example, tuple | list):
        return example[0], example[1] if len(example) > 1 else None
    return example, None


def only_label(whole_numbers: Iterable[str]) -> list[str]:
    """Of the fields that hold whole numbers, the one that can be the label, or none."""
    keys = [key for key in whole_numbers if key not in _ROW_KEYS]
    return keys if len(keys) == 1 else []


def renumbered(
    classes: tuple[str, ...], stored: Iterable[Any], given: Callable[[int], Any]
) -> tuple[str, ...] | None:
    """`classes` names the `stored` labels. This is their order for those that the items give."""
    numbers: dict[int, Any] = {}
    for index, label in enumerate(stored):
        if isinstance(label, int) and label >= len(classes):  # They are not what it names.
            return classes
        if isinstance(label, int) and label >= 0 and label not in numbers:
            with suppress(Exception):  # A damaged file is reported later, with the others.
                own = plain_label(given(index))
                numbers[label] = int(np.argmax(own)) if np.size(own) > 1 else own
        if len(numbers) == len(classes):
            break
    if all(np.ravel(own)[0] == label for label, own in numbers.items()):
        return classes
    names = {np.ravel(own)[0]: classes[label] for label, own in numbers.items()}
    is_whole = names.keys() == set(range(len(classes)))
    return tuple(names[at] for at in range(len(classes))) if is_whole else None
