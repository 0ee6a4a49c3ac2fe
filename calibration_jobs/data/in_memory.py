"""Data that a Python program holds: arrays, torch data sets and Hugging Face data sets.

Each gives its images as they are stored, since a server gets those and no loader. What the data
set's own code makes of them is kept as `OwnCode`, for `sources/transforms.py` to check.
No library is imported to find out what kind of data it is.
"""

import copy
import hashlib
import importlib
import os
import pickle
import sys
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import accumulate
from pathlib import Path
from types import FrameType
from typing import Any

import numpy as np
from PIL import Image

from ...models.base.errors import DataError, ImageError
from ...models.images.decoding import decode_image, read_picture
from ...models.images.inputs import image_content
from ..base.progress import progress
from .dataset import UNLABELLED, Item, LazyStrings, NumberedDataset
from .files import printable

_SAMPLES = 16
_IMAGE_KEYS = ("image", "img", "pixel_values")
_LABEL_KEYS = ("label", "labels", "target")
_ROW_KEYS = ("id", "idx", "index")
_TRANSFORM_NAMES = ("transform", "transforms")
_TRANSFORM_MODULES = ("torchvision.transforms", "timm.data", "albumentations.")
_FOLDERS = "torchvision.datasets.folder"


@dataclass(frozen=True)
class OwnCode:
    """The way of an image through a data set's own code, which a bundle is held to."""

    transforms: list[Any]
    count: int
    stored: Callable[[int], Any]  # the file or the raw image, as a server would get it
    before: Callable[[int], Any]  # as the transform gets it
    after: Callable[[int], Any]  # as the data set gives it


@dataclass(frozen=True)
class _Examples:
    """What each kind of data is brought to."""

    count: int
    # An image as it is stored, and its label or None. A costly label comes as a function.
    read: Callable[[int], tuple[Any, Any]]
    classes: tuple[str, ...] | None = None
    name: Callable[[int], str] = str
    own_code: tuple[OwnCode, ...] = ()

    def image(self, index: int) -> Any:
        return self.read(index)[0]

    def label(self, index: int) -> Any:
        with suppress(Exception):  # A damaged file is reported later, with the others.
            return _plain_label(self.read(index)[1])

    def subset(self, indices: list[int]) -> "_Examples":
        read, name = (lambda at: self.read(indices[at])), (lambda at: self.name(indices[at]))
        return replace(self, count=len(indices), read=read, name=name)


class MemoryDataset(NumberedDataset):
    """Lives for one job, since what it wraps may change before the next."""

    def __init__(self, data: Any, argument: str) -> None:
        """`argument` is what the caller named it, for messages."""
        title = f"{argument} ({'arrays' if isinstance(data, tuple) else type(data).__name__})"
        self.path = title
        self._examples = examples = _examples(title, data)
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
        labels = [None if isinstance(x, float) and np.isnan(x) else x for x in labels]  # of pandas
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
            label = _plain_label(label) if labelled else None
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


def sample_positions(count: int) -> list[int]:
    """A few, spread from the first to the last."""
    return np.linspace(0, count - 1, min(count, _SAMPLES)).astype(int).tolist()


def _are_equal(first: Item, second: Item) -> bool:
    if isinstance(first, bytes):
        return isinstance(second, bytes) and first == second
    return np.array_equal(np.asarray(first), np.asarray(second))


def _examples(title: str, data: Any) -> _Examples:
    if _is_a(data, "datasets", "Dataset"):
        return _huggingface_examples(title, data)
    if isinstance(data, tuple) and len(data) == 2:
        return _array_examples(title, *data)
    is_stream = _is_a(data, "torch.utils.data", "IterableDataset")  # It may have a length.
    if not _is_sequence(data) or is_stream or isinstance(data, tuple) or hasattr(data, "columns"):
        raise DataError(
            f"{title} cannot be read as images by their index. Give a path, a torch Dataset, a "
            "Hugging Face dataset, or (images, labels). Of a DataLoader give its .dataset (or the "
            "Subset that its sampler picks), of a DatasetDict one split, and of a stream a list."
        )
    if hasattr(data, "dtype"):
        return _array_examples(title, data, None)
    return _torch_examples(title, data)


def _is_a(value: Any, module: str, name: str) -> bool:
    # A user's own datasets.py may have a class of that name, but has no version.
    library = sys.modules.get(module.partition(".")[0])
    kind = getattr(sys.modules.get(module), name, ())
    return hasattr(library, "__version__") and isinstance(value, kind)


def _array_examples(title: str, images: Any, labels: Any) -> _Examples:
    images, labels = _by_position(images), _by_position(labels)
    shape = tuple(getattr(images, "shape", ()))
    if len(shape) == 2 or (len(shape) == 3 and shape[2] == 3) or len(shape) > 4:
        raise DataError(
            f"The images of {title} have the shape {shape}, not (N, height, width) or "
            "(N, height, width, channels). Reshape them; for one image, give images[None]."
        )
    if not _is_sequence(images) or not (labels is None or _is_sequence(labels)):
        raise DataError(
            f"{title} is a pair of {type(images).__name__} and {type(labels).__name__}. Give "
            "(images, labels) as two arrays or lists, or many images in a list."
        )
    if labels is not None and len(labels) != len(images):
        raise DataError(
            f"{title} has {len(images)} images and {len(labels)} labels. Give one label for each."
        )
    return _Examples(len(images), lambda at: (images[at], None if labels is None else labels[at]))


def _by_position(values: Any) -> Any:
    """A pandas column is indexed by its row names, which a shuffle or a split leaves behind."""
    return values.tolist() if hasattr(values, "iloc") and values.ndim == 1 else values


def _is_sequence(values: Any) -> bool:
    if isinstance(values, str | bytes | Mapping) or getattr(values, "ndim", 1) == 0:
        return False
    return isinstance(values, Sized) and hasattr(values, "__getitem__")


def _huggingface_examples(title: str, dataset: Any) -> _Examples:
    datasets = importlib.import_module("datasets")
    features = dataset.features
    pictures = [name for name, kind in features.items() if isinstance(kind, datasets.Image)]
    if len(pictures) != 1:
        raise DataError(
            f"{title} needs one column of images, and has {len(pictures)} among "
            f"{', '.join(features)}. Mark one with cast_column(NAME, datasets.Image()), or drop "
            "the others with remove_columns()."
        )
    labelled = [name for name in ("label", "labels") if name in features] or [
        name for name, kind in features.items() if isinstance(kind, datasets.ClassLabel)
    ]
    labelled = labelled or _only_label(
        name for name, kind in features.items() if "int" in str(getattr(kind, "dtype", ""))
    )
    if len(labelled) > 1:
        raise DataError(
            f"{title} has labels in {' and '.join(labelled)}. Choose one with "
            f"select_columns([{pictures[0]!r}, {labelled[0]!r}])."
        )
    picture, label = pictures[0], labelled[0] if labelled else None
    decoded = dataset.with_format(None).select_columns([picture, *labelled])
    stored = decoded.cast_column(picture, datasets.Image(decode=False))

    def read(index: int) -> tuple[Any, Any]:
        row = stored[index]
        file = row[picture]
        return file and (file["bytes"] or file["path"]), row.get(label)

    plain = _Examples(len(dataset), read, tuple(getattr(features.get(label), "names", ())) or None)
    if not (transform := dataset.format["format_kwargs"].get("transform")):
        return plain

    def after(index: int) -> Any:
        row = dataset[index]
        return _pair(row, "pixel_values" if "pixel_values" in row else picture)[0]

    def own_label(index: int) -> Any:
        """The transform may renumber the labels too."""
        row = dataset[index]
        own = row[label] if label in row else _pair({**row, "image": ""})[1]
        return plain.label(index) if own is None else own

    return _Examples(
        len(dataset),
        lambda index: (plain.image(index), partial(own_label, index)),
        plain.classes and _renumbered(plain.classes, stored[label], own_label),
        own_code=(OwnCode([transform], len(dataset), plain.image, plain.image, after),),
    )


def _torch_examples(title: str, dataset: Any) -> _Examples:
    if _reads_like(dataset, "torch.utils.data", "Subset"):
        return _examples(title, dataset.dataset).subset(list(map(int, dataset.indices)))
    if _reads_like(dataset, "torch.utils.data", "ConcatDataset"):
        return _joined(title, [_examples(title, part) for part in dataset.datasets])

    attributes = getattr(dataset, "__dict__", {})
    transforms = {name: value for name, value in attributes.items() if _is_transform(name, value)}
    plain = dataset
    if transforms:
        plain = copy.copy(dataset)  # The user's own keeps its transform.
        vars(plain).update(dict.fromkeys(transforms, _unchanged))
    is_folder = _reads_like(dataset, _FOLDERS, "DatasetFolder")

    def before(index: int) -> Any:
        return _pair(plain[index])[0]

    def own_label(index: int) -> Any:
        if is_folder:  # with no decoding
            return (dataset.target_transform or _unchanged)(dataset.samples[index][1])
        return _pair(dataset[index])[1]

    store = _store(dataset, before)
    if store is None and _reads_bgr(before):
        raise DataError(
            f"{title} reads its images with OpenCV, which gives BGR, and its files cannot be found "
            "to check the channel order. In `__getitem__`, put the file's path in a variable "
            "before you read it."
        )

    def read(index: int) -> tuple[Any, Any]:
        return (store.image(index), partial(own_label, index)) if store else _pair(plain[index])

    def name(index: int) -> str:
        return printable(str(dataset.samples[index][0] if is_folder else index))

    inner = store.own_code[0].transforms if store and store.own_code else []
    own = OwnCode(
        [*inner, *transforms.values()],
        len(dataset),
        stored=lambda index: read(index)[0],
        before=before,
        after=lambda index: _pair(dataset[index], "pixel_values")[0],
    )
    classes = _classes(dataset, store, own_label)
    return _Examples(len(dataset), read, classes, name, (own,) if store or transforms else ())


def _joined(title: str, parts: list[_Examples]) -> _Examples:
    classes = max((part.classes or () for part in parts), key=len)
    if not all(set(part.classes or ()) <= set(classes) for part in parts):
        raise DataError(
            f"The parts of {title} have different classes, and none has them all. Join data sets "
            "whose `classes` are the same."
        )
    starts = [0, *accumulate(part.count for part in parts)]

    def by_name(label: Any, names: tuple[str, ...]) -> Any:
        number = _label_number(label)
        return classes.index(names[int(number)]) if number in range(len(names)) else number

    def read(index: int) -> tuple[Any, Any]:
        index = range(starts[-1])[index]  # A Subset may count from the end.
        part = parts[at := bisect_right(starts, index) - 1]
        image, label = part.read(index - starts[at])
        is_other = part.classes and part.classes != classes
        return image, partial(by_name, label, part.classes or ()) if is_other else label

    own_code = tuple(each for part in parts for each in part.own_code)
    return _Examples(starts[-1], read, classes or None, own_code=own_code)


def _plain_label(label: Any) -> Any:
    label = label() if callable(label) else label
    return label.tolist() if hasattr(label, "tolist") else label


def _label_number(label: Any) -> Any:
    """Also of a one-hot row, or a row of one."""
    row = np.ravel(_plain_label(label))
    return int(row.argmax()) if len(row) > 1 else row.item()


def _pair(example: Any, first: str = "image") -> tuple[Any, Any]:
    """The image and the label of an item. `first` is the key that its image is looked for under."""
    if isinstance(example, Mapping):
        image = next((example[key] for key in (first, *_IMAGE_KEYS) if key in example), None)
        if image is None:
            raise KeyError(f"it has none of {', '.join(_IMAGE_KEYS)}")
        whole = [
            key
            for key, value in example.items()
            if not getattr(value, "ndim", 0) and isinstance(_plain_label(value), int)
        ]
        keys = [key for key in _LABEL_KEYS if key in example] or _only_label(whole)
        return image, example[keys[0]] if keys else None
    if isinstance(example, tuple | list):
        return example[0], example[1] if len(example) > 1 else None
    return example, None


def _only_label(whole_numbers: Iterable[str]) -> list[str]:
    """Of the fields that hold whole numbers, the one that can be the label, or none."""
    keys = [key for key in whole_numbers if key not in _ROW_KEYS]
    return keys if len(keys) == 1 else []


def _renumbered(
    classes: tuple[str, ...], stored: Iterable[Any], given: Callable[[int], Any]
) -> tuple[str, ...] | None:
    """`classes` names the `stored` labels. This is their order for those that the items give."""
    numbers: dict[int, Any] = {}
    for index, label in enumerate(stored):
        if isinstance(label, int) and label >= len(classes):  # They are not what it names.
            return classes
        if isinstance(label, int) and label >= 0 and label not in numbers:
            with suppress(Exception):  # A damaged file is reported later, with the others.
                numbers[label] = _label_number(given(index))
        if len(numbers) == len(classes):
            break
    if all(own == label for label, own in numbers.items()):
        return classes
    names = {own: classes[label] for label, own in numbers.items()}
    is_whole = names.keys() == set(range(len(classes)))
    return tuple(names[at] for at in range(len(classes))) if is_whole else None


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


def _store(dataset: Any, before: Callable[[int], Any]) -> _Examples | None:
    """The files or raw images that the items are made from. A server gets those, and no loader."""
    stores, file = list(_columns(dataset)), partial(_named_file, before)
    if has_files := _pixels(file, len(dataset) - 1) is not None:
        stores.append(_Examples(len(dataset), lambda at: (file(at) or before(at), None)))
    changed = None  # The first that has images, but not those of the items.
    for store in stores:
        stored = partial(_pixels, store.image)
        index = next((at for at in sample_positions(store.count) if stored(at) is not None), None)
        if index is None:
            continue
        is_item = partial(np.array_equal, item := _pixels(before, index))
        if is_item(stored(index)):
            return store
        others = map(stored, range(store.count))
        if not has_files and item is not None and any(map(is_item, others)):
            return None  # Its items are these raw images, in another order.
        changed = changed or store
    return changed


def _columns(dataset: Any) -> Iterator[_Examples]:
    """Whatever it holds with one entry an item."""
    for value in getattr(dataset, "__dict__", {}).values():
        with suppress(Exception):  # It may hold any object.
            if value is not dataset and len(value) == len(dataset):
                yield _examples("", (value, None) if hasattr(value, "dtype") else value)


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


def _pixels(read: Callable[[int], Any], index: int) -> Any:
    """None where it gives no image."""
    with suppress(Exception):  # the user's code may raise anything
        content: Any = image_content(read(index))
        return np.asarray(decode_image(content).convert("RGB"))


def _classes(
    dataset: Any, store: _Examples | None, own_label: Callable[[int], Any]
) -> tuple[str, ...] | None:
    """The name of each number that the items give."""
    names, numbers = getattr(dataset, "classes", None), getattr(dataset, "class_to_idx", None)
    if isinstance(numbers, Mapping) and set(numbers.values()) == set(range(len(numbers))):
        names = sorted(numbers, key=numbers.__getitem__)
    if not isinstance(names, list | tuple):
        if store is None or store.classes is None:
            return None
        return _renumbered(store.classes, map(store.label, range(store.count)), own_label)
    if not names or not all(isinstance(x, str) for x in names) or len(set(names)) < len(names):
        return None
    if isinstance(dataset, getattr(sys.modules.get(_FOLDERS), "DatasetFolder", ())):
        # Whoever renumbers its samples seldom updates all of `classes`, `class_to_idx`, `targets`.
        labels = [_plain_label(sample[1]) for sample in dataset.samples]
        folders = (Path(sample[0]).parent.name for sample in dataset.samples)
        counts = Counter(zip(map(str, labels), folders, strict=True))
        commonest = dict(sorted(counts, key=counts.__getitem__))  # each label's folder
        found = [commonest.get(str(at), "") for at in range(len(names))]
        return _renumbered(tuple(found if set(found) == set(names) else names), labels, own_label)
    if hasattr(dataset, "targets"):  # In torchvision, these are what `classes` names.
        return _renumbered(tuple(names), map(_plain_label, dataset.targets), own_label)
    return None if getattr(dataset, "target_transform", None) else tuple(names)
