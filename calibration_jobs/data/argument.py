"""The data that a Python function is given: a path, or data in memory."""

import os
from pathlib import Path
from typing import Any, Protocol

from ...models.base.errors import SettingsError
from ..base.options import PathLike
from .dataset import Dataset
from .exports import with_export_labels
from .in_memory.load import open_in_memory
from .load import open_dataset


class Indexable(Protocol):
    """A torch or Hugging Face data set, `(images, labels)`, or images alone."""

    def __getitem__(self, index: Any, /) -> Any: ...


Data = PathLike | Indexable | Dataset


def open_data(
    data: Data, argument: str, *, labels: bool = True, export: bool = False, ray: bool = False
) -> Dataset:
    """`labels` is whether the job uses any, and `export` whether those of an export too."""
    if isinstance(data, Dataset):
        return data
    if isinstance(data, str | os.PathLike):
        dataset = open_dataset(Path(data), stores=ray)
        return with_export_labels(dataset) if export else dataset
    if ray:
        raise SettingsError(
            f"With ray=, the workers read the images themselves, and {argument} is in this "
            "program's memory. Give a path that every node can read, or leave ray= out."
        )
    dataset = open_in_memory(data, argument)
    if labels:
        dataset.read_labels()
    return dataset
