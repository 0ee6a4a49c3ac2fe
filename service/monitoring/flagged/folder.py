"""One folder of images as plain files, which several replicas may share.

ROOT/<id>/ holds image.<suffix>, record.json and, after feedback, label.json and the empty file
`counted`. A folder appears and goes by one rename, so no lock between processes is needed. Nothing
else in ROOT is touched.
"""

import os
import re
import secrets
import shutil
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from pydantic import TypeAdapter

from ....models.prediction_ids import read_id
from .records import Earlier, Entry, Record, TrueLabel

_RECORD, _LABEL, _COUNTED = "record.json", "label.json", "counted"
_LABEL_JSON = TypeAdapter(TrueLabel)
_TEMPORARY = re.compile(r"\.flagged-[0-9a-f]{16}")
_ABANDONED_SECONDS = 600


class ImageFolder:
    def __init__(
        self,
        root: Path,
        max_bytes: int,
        max_images: int,
        retention: float,
        gives_way_to: Sequence["ImageFolder"] = (),
    ) -> None:
        """What the folders of `gives_way_to` hold counts against this one's limits."""
        self._root, self._gives_way_to = root, gives_way_to
        self._max_bytes, self._max_images, self._retention = max_bytes, max_images, retention
        self._lock = threading.Lock()  # guards changes to the three below
        self._entries: dict[str, Entry] = {}  # the oldest first
        self.images = self.size = 0

    def add(self, record: Record, image: bytes) -> bool:
        """Makes room by removing the oldest. False for an image that even that would not fit."""
        text = record.model_dump_json().encode()
        entry = _entry(record.result["id"], record, len(image) + len(text))
        if not self._fits(1, entry.size):
            return False
        partial = self._temporary_name()
        with self._lock:
            self._trim(images=1, size=entry.size)
            try:
                self._root.mkdir(mode=0o700, exist_ok=True)
                partial.mkdir()
                (partial / f"image.{record.suffix}").write_bytes(image)
                (partial / _RECORD).write_bytes(text)
                partial.rename(self._root / entry.id)
            except OSError:
                shutil.rmtree(partial, ignore_errors=True)
                raise
            self._entries[entry.id] = entry
            self.images, self.size = self.images + 1, self.size + entry.size
        return True

    def refresh(self) -> None:
        """Catch up with other replicas and with people, and apply the limits."""
        with self._lock:
            try:
                names = os.listdir(self._root)  # noqa: PTH208 (thousands of Path objects are slow)
            except FileNotFoundError:  # It comes with its first image.
                names = []
            found = (self._entries.get(name) or self._adopt(name) for name in names)
            self._entries = {entry.id: entry for entry in sorted(filter(None, found))}
            self.images = len(self._entries)
            self.size = sum(entry.size for entry in self._entries.values())
            self._trim()

    def trim(self) -> None:
        with self._lock:
            self._trim()

    def entries(self) -> list[Entry]:
        """It never waits, not even for the lock, which a disk that hangs would hold."""
        return list(self._entries.copy().values())

    def holds(self, id: str) -> bool:
        return read_id(id) is not None and (self._root / id).is_dir()

    def record(self, id: str) -> Record | None:
        """None if there is no such image, or it has expired."""
        with suppress(FileNotFoundError, ValueError):
            record = Record.model_validate_json(self._file(id, _RECORD).read_bytes())
            return None if self._has_expired(record.time.timestamp()) else record
        return None

    def image(self, id: str, record: Record) -> bytes | None:
        with suppress(FileNotFoundError):
            return self._file(id, f"image.{record.suffix}").read_bytes()
        return None

    def label(self, id: str) -> TrueLabel | None:
        with suppress(FileNotFoundError, ValueError):
            return _LABEL_JSON.validate_json(self._file(id, _LABEL).read_bytes())
        return None

    def set_label(self, id: str, label: TrueLabel) -> Earlier | None:
        """None if the image is not here."""
        earlier, partial = self.label(id), self._file(id, self._temporary_name().name)
        try:
            partial.write_bytes(_LABEL_JSON.dump_json(label))
            partial.replace(self._file(id, _LABEL))
            is_first = earlier is None and self._mark_as_counted(id)
        except FileNotFoundError:
            return None
        finally:
            partial.unlink(missing_ok=True)
        return Earlier(not is_first, earlier)

    def remove_label(self, id: str) -> None:
        if self.label(id):
            with suppress(FileNotFoundError):
                self._mark_as_counted(id)  # A label of release 0.1.0 has no mark.
                self._file(id, _LABEL).unlink()

    def delete(self, id: str) -> bool:
        """Whether the image was here."""
        with self._lock:
            return read_id(id) is not None and self._remove(id)

    def _mark_as_counted(self, id: str) -> bool:
        """True for one caller only, of all replicas."""
        try:
            self._file(id, _COUNTED).touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    def _file(self, id: str, name: str) -> Path:
        if read_id(id) is None:  # So a caller's text never becomes a path.
            raise FileNotFoundError(id)
        return self._root / id / name

    def _adopt(self, name: str) -> Entry | None:
        folder, abandoned = self._root / name, time.time() - _ABANDONED_SECONDS
        with suppress(FileNotFoundError, NotADirectoryError):
            if _TEMPORARY.fullmatch(name) and folder.stat().st_mtime < abandoned:
                shutil.rmtree(folder)
            elif read_id(name):
                with suppress(FileNotFoundError, ValueError):
                    text = (folder / _RECORD).read_bytes()
                    record = Record.model_validate_json(text)
                    size = (folder / f"image.{record.suffix}").stat().st_size
                    return _entry(name, record, size + len(text))
                self._remove(name)  # Torn by a power cut. Left here, it would never expire.
        return None

    def _fits(self, images: int, size: int) -> bool:
        images += sum(folder.images for folder in self._gives_way_to)
        size += sum(folder.size for folder in self._gives_way_to)
        return images <= self._max_images and size <= self._max_bytes

    def _trim(self, *, images: int = 0, size: int = 0) -> None:
        while oldest := next(iter(self._entries.values()), None):
            fits = self._fits(self.images + images, self.size + size)
            if fits and not self._has_expired(oldest.time):
                return
            self._remove(oldest.id)

    def _remove(self, id: str) -> bool:
        leaving, was_here = self._temporary_name(), False
        with suppress(FileNotFoundError):  # Another replica may be first.
            (self._root / id).rename(leaving)
            was_here = True
            shutil.rmtree(leaving)
        if entry := self._entries.pop(id, None):
            self.images, self.size = self.images - 1, self.size - entry.size
        return was_here

    def _has_expired(self, stored: float) -> bool:
        return stored + self._retention <= time.time()

    def _temporary_name(self) -> Path:
        return self._root / f".flagged-{secrets.token_hex(8)}"


def _entry(id: str, record: Record, size: int) -> Entry:
    model, version = record.result["model"], record.result["version"]
    head, is_accepted = record.head or version, record.result["decision"] == "accept"
    stored = record.time.timestamp()
    return Entry(stored, id, size, model, version, record.source, head, is_accepted)
