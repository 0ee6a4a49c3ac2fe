"""A torch Dataset, or any other sequence of examples, read without its transform."""

import copy
import sys
from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import replace
from itertools import accumulate
from typing import Any

from ....models.base.errors import DataError
from ..files import printable
from .examples import Examples, Transformed

_TRANSFORM_NAMES = ("transform", "transforms")
_TRANSFORM_MODULES = ("torchvision.transforms", "timm.data")
_IMAGE_KEYS = ("image", "img", "pixel_values")
_LABEL_KEYS = ("label", "labels", "target")


def torch_examples(title: str, dataset: Any) -> Examples:
    if _reads_like(dataset, "torch.utils.data", "Subset"):
        return _subset(torch_examples(title, dataset.dataset), list(map(int, dataset.indices)))
    if _reads_like(dataset, "torch.utils.data", "ConcatDataset"):
        return _joined(title, [torch_examples(title, part) for part in dataset.datasets])

    attributes = getattr(dataset, "__dict__", {})
    transforms = {name: value for name, value in attributes.items() if _is_transform(name, value)}
    plain, transformed = dataset, ()
    if transforms:
        plain = copy.copy(dataset)  # The user's own keeps its transform.
        vars(plain).update(dict.fromkeys(transforms, _unchanged))
        own = Transformed(
            list(transforms.values()),
            len(dataset),
            before=lambda index: _pair(plain[index])[0],
            after=lambda index: _pair(dataset[index])[0],
        )
        transformed = (own,)
    examples = Examples(
        len(dataset), lambda index: _pair(plain[index]), _classes(dataset), transformed=transformed
    )
    return _as_files(dataset, examples) if _is_image_folder(dataset) else examples


def _reads_like(dataset: Any, module: str, name: str) -> bool:
    """Whether it is of that class, and does not make its examples in a way of its own."""
    kind = getattr(sys.modules.get(module), name, None)
    return kind is not None and type(dataset).__getitem__ is kind.__getitem__


def _is_transform(name: str, value: Any) -> bool:
    # torchvision's `transforms` only joins its `transform` and its `target_transform`.
    if name == "target_transform" or type(value).__name__ == "StandardTransform":
        return False
    is_known = type(value).__module__.startswith(_TRANSFORM_MODULES)
    return callable(value) and (is_known or name in _TRANSFORM_NAMES)


def _unchanged(*values: Any, **named: Any) -> Any:
    """In each way that transforms are called: on an image, on a pair, or by keyword."""
    return named or (values[0] if len(values) == 1 else values)


def _pair(example: Any) -> tuple[Any, Any]:
    if isinstance(example, Mapping):
        image, label = (
            next((example[key] for key in keys if key in example), None)
            for keys in (_IMAGE_KEYS, _LABEL_KEYS)
        )
        if image is None:
            raise KeyError(f"it has none of {', '.join(_IMAGE_KEYS)}")
        return image, label
    if isinstance(example, tuple | list):
        return example[0], example[1] if len(example) > 1 else None
    return example, None


def _classes(dataset: Any) -> tuple[str, ...] | None:
    names = getattr(dataset, "classes", None)
    if getattr(dataset, "target_transform", None) or not isinstance(names, list | tuple):
        return None
    are_names = all(isinstance(name, str) for name in names) and len(set(names)) == len(names)
    return tuple(names) if names and are_names else None


def _is_image_folder(dataset: Any) -> bool:
    folder = "torchvision.datasets.folder"
    if not _reads_like(dataset, folder, "DatasetFolder"):
        return False
    return dataset.loader in (sys.modules[folder].default_loader, sys.modules[folder].pil_loader)


def _as_files(folder: Any, examples: Examples) -> Examples:
    """So that they are decoded as the server will decode them, and many at a time."""

    def read(index: int) -> tuple[Any, Any]:
        path, label = folder.samples[index]
        return path, (folder.target_transform or _unchanged)(label)

    return replace(examples, read=read, name=lambda at: printable(str(folder.samples[at][0])))


def _subset(whole: Examples, indices: list[int]) -> Examples:
    return replace(
        whole,
        count=len(indices),
        read=lambda index: whole.read(indices[index]),
        name=lambda index: whole.name(indices[index]),
    )


def _joined(title: str, parts: list[Examples]) -> Examples:
    classes = {part.classes for part in parts} - {None}
    if len(classes) > 1:
        raise DataError(
            f"The parts of {title} have different classes, so one number means several. Join "
            "data sets whose `classes` are the same."
        )
    starts = [0, *accumulate(part.count for part in parts)]

    def read(index: int) -> tuple[Any, Any]:
        index = range(starts[-1])[index]  # A Subset may count from the end.
        at = bisect_right(starts, index) - 1
        return parts[at].read(index - starts[at])

    transformed = tuple(each for part in parts for each in part.transformed)
    return Examples(starts[-1], read, next(iter(classes), None), transformed=transformed)
