"""What the user's production system answered for some images, for a fit to reproduce."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from pathlib import Path

import numpy as np

from ...models.base.errors import DataError
from .class_lists import ClassList
from .dataset import Dataset
from .image_tables import LABEL_TITLES, ImageTable, holds_numbers
from .labels import ClassFinder, class_indices, gap_labels
from .tables import Row, header_key, whole_number

# Beside a prediction, a column headed "label" is the truth, which the model need not reproduce.
_PREDICTION_TITLES = (
    *("expected", "expectedlabel", "prediction", "predicted", "predictedlabel", "predictedclass"),
    *("pred", "predlabel", "predclass", "ypred", "productionlabel", "top1"),
)
_LOGIT_TITLE = re.compile(r"logits?[\W_]*(.*?)[\])]?|(.*?)[\W_]+logits?", re.IGNORECASE)
_SUMMARY_TITLE = re.compile(r"^(max|min|mean|top1?)logit$|^logit(max|min|mean|std)$")
_OUTPUT_TITLE = re.compile(r"(?:output|out|score|class|l|z|f)?(\d+)")


@dataclass(frozen=True, eq=False)
class Expectations:
    dataset: Dataset
    # -1 where a row gives no label.
    class_indices: np.ndarray | None
    # One column a class, or a single column for a model with one logit.
    logits: np.ndarray | None
    # The most by which writing the logits down can have rounded one.
    tolerance: float


def read_expectations(path: str | Path, classes: ClassList) -> Expectations:
    """Read a table of paths with labels, logits or both."""
    table = ImageTable.read(Path(path))
    count = len(classes.names)
    label_column, logit_columns = (
        _columns_by_title(table, classes) if table.header else _columns_by_position(table, count)
    )
    if logit_columns and len(logit_columns) not in ((1, 2) if count == 2 else (count,)):
        raise DataError(
            f"{path} has {len(logit_columns)} column(s) of logits, but the model has {count} "
            "classes. Write one column for each of its outputs."
        )
    rows = list(table.rows())
    dataset = table.dataset(rows, label_column)
    if set(dataset.labels or ()) <= {None, *gap_labels(dataset, classes)}:
        dataset.labels = None
    if dataset.labels is None and not logit_columns:
        raise DataError(
            f"{path} gives neither labels nor logits. Add a column headed 'label', "
            "or columns headed 'logit_0', 'logit_1' and so on."
        )
    indices = None if dataset.labels is None else class_indices(dataset, classes)
    if not logit_columns:
        return Expectations(dataset, indices, None, 0.0)
    return Expectations(dataset, indices, *_read_logits(Path(table.path), rows, logit_columns))


def _columns_by_position(table: ImageTable, class_count: int) -> tuple[int | None, list[int]]:
    """The label comes before the logits, if there is one."""
    columns = table.other_columns
    if columns and (class_count == 2 or len(columns) != class_count):
        cells = filter(None, (row.cell(columns[0]) for row in table.sample))
        if not holds_numbers(table.sample, columns[0]) or None not in map(whole_number, cells):
            return columns[0], columns[1:]
    return None, columns


def _columns_by_title(table: ImageTable, classes: ClassList) -> tuple[int | None, list[int]]:
    label = table.column((*_PREDICTION_TITLES, *LABEL_TITLES))
    titles = {column: table.header[column] for column in table.other_columns if column != label}
    # The part of each title that says whose logit it is: "3" in "logit_3".
    owners = {
        column: match[1] or match[2] or ""
        for column, title in titles.items()
        if (match := _LOGIT_TITLE.fullmatch(title)) and not _SUMMARY_TITLE.search(header_key(title))
    }
    if len(owners) == 1:
        return label, list(owners)
    finder = ClassFinder(classes)
    if not owners:
        named = {column: title for column, title in titles.items() if finder.find(title)}
        numbered = {
            column: match[1]
            for column, title in titles.items()
            if (match := _OUTPUT_TITLE.fullmatch(header_key(title)))
        }
        owners = max(named, numbered, key=len)
        if len(owners) < 2:
            return label, []
    return label, _in_class_order(Path(table.path), owners, finder)


def _in_class_order(path: Path, owners: dict[int, str], finder: ClassFinder) -> list[int]:
    """Columns sorted by their numbers or class names, since logit_10 may stand before logit_2."""
    numbers = {whole_number(owner): column for column, owner in owners.items()}
    for first in (0, 1):
        if set(numbers) == set(range(first, first + len(owners))):
            return [numbers[first + at] for at in range(len(owners))]
    columns: dict[int, int] = {}
    for column, owner in owners.items():
        free = [index for index in finder.find(owner) if index not in columns]
        if not free:
            raise DataError(
                f"{path}: it is unclear whose logit column {column + 1} ({owner!r}) holds. "
                "Head the columns 'logit_0', 'logit_1' and so on, with no gap."
            )
        columns[free[0]] = column
    return [columns[index] for index in sorted(columns)]


def _read_logits(path: Path, rows: Sequence[Row], columns: list[int]) -> tuple[np.ndarray, float]:
    logits = np.empty((len(rows), len(columns)))
    finest_place, most_digits = 0, 1
    for at, row in enumerate(rows):
        numbers = [_decimal(path, row, column) for column in columns]
        logits[at] = [float(number) for number in numbers]
        for _, digits, place in map(Decimal.as_tuple, numbers):
            finest_place = min(finest_place, int(place))
            most_digits = max(most_digits, len(digits))
    # Writers keep a number of decimals or a number of digits, and drop zeros at the end. So a
    # short "1.5" says nothing, while the finest place and the longest number bound the rounding.
    leading_place = Decimal(float(np.abs(logits).max())).adjusted()
    return logits, 0.5 * 10.0 ** max(finest_place, leading_place + 1 - most_digits)


def _decimal(path: Path, row: Row, column: int) -> Decimal:
    cell = row.cell(column)
    try:
        number = Decimal(cell.replace(",", ".").replace("\u2212", "-"))
        if number.is_finite() and math.isfinite(number):
            return number
    except InvalidOperation:
        pass
    raise DataError(
        f"{path}, line {row.line}, column {column + 1}: {cell!r} is not a finite number. "
        "Write every logit, like -1.25, or delete the row."
    )
