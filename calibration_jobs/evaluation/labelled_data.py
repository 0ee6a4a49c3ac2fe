"""The data of an evaluation, with the model's class for each image."""

import os

from ...models.base.arrays import Ints
from ...models.base.errors import DataError
from ..base.progress import log
from ..data import ClassList, Dataset, class_indices
from ..data.argument import Data, open_data
from ..data.exports import has_export_table


def with_labels(data: Data, dataset: Dataset, classes: ClassList) -> tuple[Dataset, Ints]:
    """`dataset` is `data`, opened. An export whose labels are of no use is evaluated without."""
    if not isinstance(data, str | os.PathLike) or dataset.labels or dataset.label_fault:
        return dataset, class_indices(dataset, classes)
    try:
        if has_export_table(dataset):
            labelled = open_data(data, "data", export=True)
            if len(labelled) != len(dataset):
                raise DataError(
                    f"It lists {len(labelled)} images, and there are {len(dataset)}. To evaluate "
                    "those that it lists, give the table itself."
                )
            return labelled, class_indices(labelled, classes)
    except DataError as error:
        log.warning("The labels.csv of %s is not used. %s", dataset.path, error)
    return dataset, class_indices(dataset, classes)
