"""Open data in memory with the reader for its kind, and import no library to find it out."""

import sys
from collections.abc import Mapping, Sized
from typing import Any

from ....models.base.errors import DataError
from .arrays import array_examples
from .dataset import MemoryDataset
from .examples import Examples
from .huggingface import huggingface_examples
from .torch_datasets import torch_examples

_FORMS = "a path, a torch Dataset, a Hugging Face dataset, or (images, labels)"


def open_in_memory(data: Any, argument: str) -> MemoryDataset:
    """`argument` is what the caller named it, for messages."""
    title = f"{argument} ({'arrays' if isinstance(data, tuple) else type(data).__name__})"
    return MemoryDataset(title, _examples(title, data))


def _examples(title: str, data: Any) -> Examples:
    if _is_a(data, "datasets", "Dataset"):
        return huggingface_examples(title, data)
    if _is_a(data, "torch.utils.data", "DataLoader"):
        raise DataError(
            f"{title} shuffles and batches. Give its .dataset; if its sampler picks some of the "
            "images, give a torch.utils.data.Subset of those."
        )
    if _is_a(data, "datasets", "DatasetDict"):
        raise DataError(f"{title} has the splits {', '.join(data)}. Give one of them.")
    if any(_is_a(data, module, "IterableDataset") for module in ("datasets", "torch.utils.data")):
        raise DataError(
            f"{title} is a stream, and the images are read more than once. Give a data set that "
            "can be indexed, or a list of its examples."
        )
    if isinstance(data, tuple) and len(data) == 2:
        return array_examples(title, *data)
    is_sequence = isinstance(data, Sized) and hasattr(data, "__getitem__")
    if not is_sequence or isinstance(data, bytes | tuple | Mapping) or hasattr(data, "columns"):
        raise DataError(f"{title} cannot be read as images. Give {_FORMS}.")
    if hasattr(data, "dtype"):
        return array_examples(title, data, None)
    return torch_examples(title, data, lambda part: _examples(title, part))


def _is_a(value: Any, module: str, name: str) -> bool:
    # A user's own datasets.py may have a class of that name, but has no version.
    library = sys.modules.get(module.partition(".")[0])
    kind = getattr(sys.modules.get(module), name, ())
    return hasattr(library, "__version__") and isinstance(value, kind)
