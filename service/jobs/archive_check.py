"""Reads an uploaded archive to its end, so that only a whole one is accepted."""

import threading
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from ...models.base.errors import quoted
from ...models.io.archive_entries import ArchiveError, Limits
from ...models.io.archives import is_image, read_entries


class FileCounts(NamedTuple):
    images: int
    skipped: int


def count_files(path: Path, limits: Limits, abandoned: threading.Event) -> FileCounts | None:
    """None if abandoned."""
    images, skipped, example = 0, 0, ""
    with closing(read_entries(path, limits)) as entries:
        for entry in entries:
            if abandoned.is_set():
                return None
            if is_image(entry):
                images += 1
            elif not entry.is_folder:
                skipped += 1
                example = example or f", only other or hidden files such as {quoted(entry.name)}"
    if not images:
        raise ArchiveError(f"The archive holds no image{example}. Pack the image files themselves.")
    return FileCounts(images, skipped)
