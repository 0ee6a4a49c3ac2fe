"""Moves in the images of earlier releases, which kept a copy for each reason to keep one.

Those are ROOT/<id> for the flagged, ROOT/sample/<id> and ROOT/review/<id>. One copy takes in what
the others know, and moves; only then do they go. So after a kill, the same steps finish the work.
"""

import logging
import re
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from ....models.prediction_ids import read_id
from . import folder as files
from .folder import COUNTED, LABEL, RECORD, UNREADABLE, Folder
from .records import KeptFor, Record, TrueLabel

logger = logging.getLogger(__name__)

_PLACES: dict[KeptFor, str] = {"sample": "sample", "review": "review", "flagged": ""}
_TEMPORARY = re.compile(r"\.flagged-[0-9a-f]{16}")
_ABANDONED_SECONDS = 600


def migrate(folder: Folder, sample_rate: float) -> set[str]:
    """Under the lock. Gives the ids. Their rate was not recorded, so it is taken to be today's."""
    copies = defaultdict[str, dict[KeptFor, Path]](dict)
    for kind, name in _PLACES.items():
        for path in (folder.root / name / each for each in files.list_folder(folder.root / name)):
            if read_id(path.name) and path.is_dir():
                copies[path.name][kind] = path
            elif _TEMPORARY.fullmatch(path.name):
                with suppress(FileNotFoundError):
                    if path.stat().st_mtime < time.time() - _ABANDONED_SECONDS:
                        folder.discard(path)
    if copies:
        logger.info("Moving %d kept images into %s", len(copies), folder.images)
    for id, paths in copies.items():
        folder.announce(id)
        with suppress(FileNotFoundError):  # A replica of that release has just removed it.
            _merge(folder, id, paths, sample_rate or 1)
    for name in filter(None, _PLACES.values()) if copies else ():
        with suppress(OSError):  # It has somebody's own files, or never was.
            (folder.root / name).rmdir()
    return set(copies)


def _merge(folder: Folder, id: str, copies: dict[KeptFor, Path], sample_rate: float) -> None:
    target = folder.images / id
    paths = [target] * target.exists() + list(copies.values())
    whole: dict[Path, Record] = {}
    labels: list[TrueLabel] = []
    for path in paths:
        with suppress(*UNREADABLE):
            if (path / LABEL).exists():
                labels.append(files.read_label(path))
            whole[path] = files.read_record(path)[0]
    if whole:
        kept, record = next(iter(whole.items()))
        kinds = {*copies, *(record.kept_for if "kept_for" in record.model_fields_set else ())}
        known = record.model_copy(update={"kept_for": sorted(kinds), "sample_rate": sample_rate})
        files.replace_file(kept / RECORD, known.model_dump_json().encode(), durable=bool(labels))
        if labels:
            files.write_label(kept, max(labels, key=lambda label: label.time or 0))
        if any((path / COUNTED).exists() for path in paths):
            (kept / COUNTED).touch()
        for path in (kept, *kept.iterdir()):
            path.chmod(0o700 if path.is_dir() else 0o600)
        if kept != target:
            if target.exists():
                folder.set_aside(target)
            kept.rename(target)
        if labels:
            for path in (target / f"image.{record.suffix}", target, folder.images):
                files.flush(path)
    for path in copies.values():
        if path in whole:
            folder.discard(path)
        else:
            folder.set_aside(path)
