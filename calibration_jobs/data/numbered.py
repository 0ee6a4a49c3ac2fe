"""Data sets whose labels come as an array: numbers, names or one-hot rows."""

from pathlib import Path

import numpy as np

from ...models.base.errors import DataError
from .dataset import Dataset

UNLABELLED = -1
MINUS_ONE_FAULT = (
    "has the labels -1 and 1, but -1 stands for an unlabelled image. Number two classes 0 and 1."
)


class NumberedDataset(Dataset):
    class_names: tuple[str, ...] | None = None
    # The labels as positions in `class_names`, or among the model's classes without those.
    label_numbers: np.ndarray | None = None

    def locate(self, index: int) -> str:
        return f"{self.path}, row {index}"

    def _take_labels(self, labels: np.ndarray) -> None:
        if labels.shape[:1] != (len(self),):
            raise DataError(
                f"{self.path} has {len(self)} images, but 'labels' has shape {labels.shape}. "
                "Save one label for each image."
            )
        labels = labels.reshape(len(self), -1)
        if labels.dtype.kind in "SU" and labels.shape[1] == 1:
            self.labels = [text or None for text in as_strings(labels[:, 0])]
            return
        self.label_numbers = numbers = _label_numbers(self.path, labels)
        texts: dict[int, str | None] = {UNLABELLED: None}
        for number in np.unique(numbers[numbers != UNLABELLED]).tolist():
            if self.class_names is None:
                texts[number] = str(number)
            elif 0 <= number < len(self.class_names):
                texts[number] = self.class_names[number]
            else:
                raise DataError(
                    f"{self.locate(int(np.argmax(numbers == number)))}: label {number} is not a "
                    f"position among the {len(self.class_names)} 'classes'. Count labels from 0."
                )
        self.labels = [texts[number] for number in numbers.tolist()] if len(texts) > 1 else None
        if set(texts) == {UNLABELLED, 1} and UNLABELLED in numbers:
            self.label_fault = f"{self.path} {MINUS_ONE_FAULT}"


def _label_numbers(path: Path | str, labels: np.ndarray) -> np.ndarray:
    """Class numbers from one column of them, or from one-hot rows."""
    if labels.dtype.kind not in "biuf" or labels.shape[1] == 0:
        valid, numbers = np.zeros(len(labels), bool), labels
    elif labels.shape[1] == 1:
        numbers = labels[:, 0].astype(np.float64)
        numbers[np.isnan(numbers)] = UNLABELLED
        valid = (numbers == numbers.round()) & (np.abs(numbers) < 2**53)
    else:
        valid = ((labels == 1).sum(axis=1) == 1) & (np.count_nonzero(labels, axis=1) == 1)
        numbers = labels.argmax(axis=1)
    if not valid.all():
        row = int(valid.argmin())
        raise DataError(
            f"{path}, row {row}: the label {np.array2string(labels[row], threshold=12)} does not "
            "name one class. Save a whole number, a name or a one-hot row for each image."
        )
    return numbers.astype(np.int64)


def as_strings(values: np.ndarray) -> list[str]:
    return [
        (value.decode("utf-8", "replace") if isinstance(value, bytes) else str(value)).strip()
        for value in values.tolist()
    ]
