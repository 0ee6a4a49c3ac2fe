"""A torch Dataset, or any other sequence of examples: its stored images, with its own labels."""

import copy
import os
import sys
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import accumulate
from pathlib import Path
from types import FrameType
from typing import Any

import numpy as np
from PIL import Image

from ....models.base.errors import DataError
from ....models.images.decoding import decode_image
from ....models.images.inputs import image_content
from ..files import printable
from .examples import Examples, OwnCode, pair, plain_label, renumbered, sample_positions

_TRANSFORM_NAMES = ("transform", "transforms")
_TRANSFORM_MODULES = ("torchvision.transforms", "timm.data", "albumentations.")
_FOLDERS = "torchvision.datasets.folder"

Opener = Callable[[Any], Examples]  # for data of any kind


def torch_examples(title: str, dataset: Any, open_part: Opener) -> Examples:
    if _reads_like(dataset, "torch.utils.data", "Subset"):
        return _subset(open_part(dataset.dataset), list(map(int, dataset.indices)))
    if _reads_like(dataset, "torch.utils.data", "ConcatDataset"):
        return _joined(title, list(map(open_part, dataset.datasets)))

    attributes = getattr(dataset, "__dict__", {})
    transforms = {name: value for name, value in attributes.items() if _is_transform(name, value)}
    plain = dataset
    if transforms:
        plain = copy.copy(dataset)  # The user's own keeps its transform.
        vars(plain).update(dict.fromkeys(transforms, _unchanged))

    is_folder = _reads_like(dataset, _FOLDERS, "DatasetFolder")

    def before(index: int) -> Any:
        return pair(plain[index])[0]

    def own_label(index: int) -> Any:
        if is_folder:  # with no decoding
            return (dataset.target_transform or _unchanged)(dataset.samples[index][1])
        return pair(dataset[index])[1]

    store = _store(dataset, before, open_part)

    if store is None and _reads_bgr(before):
        raise DataError(
            f"{title} reads its images with OpenCV, which gives BGR, and its files cannot be found "
            "to check the channel order. In `__getitem__`, put the file's path in a variable "
            "before you read it."
        )

    def read(index: int) -> tuple[Any, Any]:
        if store is None:
            return pair(plain[index])
        return store.read(index)[0], partial(own_label, index)

    def name(index: int) -> str:
        return printable(str(dataset.samples[index][0] if is_folder else index))

    inner = store.own_code[0].transforms if store and store.own_code else []
    own = OwnCode(
        [*inner, *transforms.values()],
        len(dataset),
        stored=lambda index: read(index)[0],
        before=before,
        after=lambda index: pair(dataset[index], "pixel_values")[0],
    )
    classes = _classes(dataset, store, own_label)
    return Examples(len(dataset), read, classes, name, (own,) if store or transforms else ())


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


def _store(dataset: Any, before: Callable[[int], Any], open_part: Opener) -> Examples | None:
    """The files or raw images that the items are made from. A server gets those, and no loader."""
    held = list(_columns(dataset, open_part))
    files = Examples(len(dataset), lambda at: (_named_file(before, at) or before(at), None))
    has_files = _pixels(partial(_named_file, before), len(dataset) - 1) is not None
    changed = []
    for store in held + [files] * has_files:
        stored = partial(_pixels, lambda at, store=store: store.read(at)[0])
        index = next((at for at in sample_positions(store.count) if stored(at) is not None), None)
        if index is not None:
            item: Any = _pixels(before, index)
            is_item = partial(np.array_equal, item)
            if is_item(stored(index)):  # pyright: ignore
                return store
            entries: Any = map(stored, range(store.count))
            if not has_files and item is not None and any(map(is_item, entries)):
                return None  # Its items are these raw images, in another order.
            changed.append(store)
    return changed[0] if changed else None


def _columns(dataset: Any, open_part: Opener) -> Iterator[Examples]:
    """Whatever it holds with one entry an item."""
    for value in getattr(dataset, "__dict__", {}).values():
        with suppress(Exception):  # It may hold any object.
            if value is not dataset and len(value) == len(dataset):
                yield open_part((value, None) if hasattr(value, "dtype") else value)


def _named_file(read: Callable[[int], Any], index: int) -> str | None:
    """The first image file whose path is in a variable or a result while `read` runs."""
    names, suffixes = [], tuple(Image.registered_extensions())

    def watch(frame: FrameType, _event: str, result: Any) -> None:
        for value in (result, *frame.f_locals.values()):
            is_named = isinstance(value, str) and value[-8:].lower().endswith(suffixes)
            if is_named and os.path.isfile(value):  # noqa: PTH113 (Path raises for a long text)
                names.append(value)
                sys.setprofile(None)

    _watched(partial(read, index), watch)
    return names[0] if names else None


def _reads_bgr(read: Callable[[int], Any]) -> bool:
    called = set[str]()
    with suppress(Exception):  # A damaged file is reported later, with the others.
        _watched(
            partial(read, 0), lambda _, at, f: called.add(f.__name__ if at == "c_call" else "")
        )
    return "cvtColor" not in called and not called.isdisjoint(("imread", "imdecode"))


def _watched(work: Callable[[], Any], watch: Callable[[FrameType, str, Any], None]) -> None:
    # A profile function is its thread's alone, so the user's profiler and threads are untouched.
    with ThreadPoolExecutor(1, initializer=sys.setprofile, initargs=(watch,)) as thread:
        thread.submit(work).result()


def _pixels(read: Callable[[int], Any], index: int) -> np.ndarray | None:
    with suppress(Exception):  # the user's code may raise anything
        content: Any = image_content(read(index))
        return np.asarray(decode_image(content).convert("RGB"))


def _classes(
    dataset: Any, store: Examples | None, own_label: Callable[[int], Any]
) -> tuple[str, ...] | None:
    """The name of each number that the items give."""
    names, numbers = getattr(dataset, "classes", None), getattr(dataset, "class_to_idx", None)
    if isinstance(numbers, Mapping) and set(numbers.values()) == set(range(len(numbers))):
        names = sorted(numbers, key=numbers.__getitem__)
    if not isinstance(names, list | tuple):
        if store is None or store.classes is None:
            return None
        return renumbered(store.classes, map(partial(_label, store), range(store.count)), own_label)
    if not names or not all(isinstance(x, str) for x in names) or len(set(names)) < len(names):
        return None
    if isinstance(dataset, getattr(sys.modules.get(_FOLDERS), "DatasetFolder", ())):
        # Whoever renumbers its samples seldom updates all of `classes`, `class_to_idx`, `targets`.
        labels = [plain_label(sample[1]) for sample in dataset.samples]
        folders = (Path(sample[0]).parent.name for sample in dataset.samples)
        counts = Counter(zip(map(str, labels), folders, strict=True))
        usual = dict(sorted(counts, key=counts.__getitem__))  # each label's commonest folder
        found = [usual.get(str(at), "") for at in range(len(names))]
        return renumbered(tuple(found if set(found) == set(names) else names), labels, own_label)
    if hasattr(dataset, "targets"):  # In torchvision, these are what `classes` names.
        return renumbered(tuple(names), map(plain_label, dataset.targets), own_label)
    return None if getattr(dataset, "target_transform", None) else tuple(names)


def _label(examples: Examples, index: int) -> Any:
    with suppress(Exception):  # A damaged file is reported later, with the others.
        return plain_label(examples.read(index)[1])


def _subset(whole: Examples, indices: list[int]) -> Examples:
    return replace(
        whole,
        count=len(indices),
        read=lambda index: whole.read(indices[index]),
        name=lambda index: whole.name(indices[index]),
    )


def _joined(title: str, parts: list[Examples]) -> Examples:
    classes = max((part.classes or () for part in parts), key=len)
    if not all(set(part.classes or ()) <= set(classes) for part in parts):
        raise DataError(
            f"The parts of {title} have different classes, and none has them all. Join data sets "
            "whose `classes` are the same."
        )
    starts = [0, *accumulate(part.count for part in parts)]

    def by_name(label: Any, names: tuple[str, ...]) -> Any:
        label = plain_label(label)
        number = int(np.argmax(label)) if np.size(label) > 1 else label
        return classes.index(names[int(number)]) if number in range(len(names)) else label

    def read(index: int) -> tuple[Any, Any]:
        index = range(starts[-1])[index]  # A Subset may count from the end.
        part = parts[at := bisect_right(starts, index) - 1]
        image, label = part.read(index - starts[at])
        is_other = part.classes and part.classes != classes
        return image, partial(by_name, label, part.classes or ()) if is_other else label

    own_code = tuple(each for part in parts for each in part.own_code)
    return Examples(starts[-1], read, classes or None, own_code=own_code)
