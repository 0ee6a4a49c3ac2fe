"""A CSV file of path, label and group."""

import logging
from pathlib import Path

from ...models.base.errors import DataError
from .files import FileDataset
from .image_tables import LABEL_TITLES, PATH_TITLES, ImageTable
from .tables import find_column, is_numbered_header

logger = logging.getLogger(__name__)

_GROUP_TITLES = (
    *("group", "groupid", "groups", "patient", "patientid", "subject", "subjectid"),
    *("lot", "lotid", "lotnumber", "case", "caseid", "study", "studyid"),
)


def open_listing(path: Path) -> FileDataset:
    return listed_dataset(ImageTable.read(path))


def listed_dataset(table: ImageTable) -> FileDataset:
    if table.header is None or is_numbered_header(table.header):
        label, group = _columns_by_position(table)
    else:
        label, group = _columns_by_title(table, table.header)
    return table.dataset(table.rows(), label, group)


def _columns_by_position(table: ImageTable) -> tuple[int | None, int | None]:
    others = table.other_columns
    if len(others) > 2 or (len(others) == 2 and others[0] < table.path_column):
        raise DataError(
            f"{table.path} has {len(others) + 1} columns and no header, so it is unclear which "
            "holds the labels. Add a header line with 'path', 'label' and, if wanted, 'group'."
        )
    label, group, *_ = *others, None, None
    return label, group


def _columns_by_title(table: ImageTable, header: list[str]) -> tuple[int | None, int | None]:
    label, group = table.column(LABEL_TITLES), table.column(_GROUP_TITLES)
    unknown = [column for column in table.other_columns if column != group]
    if label is None and unknown:
        # Two columns with titles in another language are read as if they had none.
        if len(header) == 2 and find_column(header, PATH_TITLES) is None:
            return unknown[0], group
        logger.warning(
            "%s is read as unlabelled. If one of its columns (%s) holds labels, head it 'label'.",
            table.path,
            ", ".join(header[column] for column in unknown[:8]),
        )
    return label, group
