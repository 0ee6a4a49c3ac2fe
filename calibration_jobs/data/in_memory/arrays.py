"""(images, labels): arrays, tensors or lists."""

from collections.abc import Mapping, Sized
from typing import Any

from ....models.base.errors import DataError
from .examples import Examples


def array_examples(title: str, images: Any, labels: Any) -> Examples:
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
    return Examples(len(images), lambda at: (images[at], None if labels is None else labels[at]))


def _by_position(values: Any) -> Any:
    """A pandas column is indexed by its row names, which a shuffle or a split leaves behind."""
    return values.tolist() if hasattr(values, "iloc") and values.ndim == 1 else values


def _is_sequence(values: Any) -> bool:
    if isinstance(values, str | bytes | Mapping) or getattr(values, "ndim", 1) == 0:
        return False
    return isinstance(values, Sized) and hasattr(values, "__getitem__")
