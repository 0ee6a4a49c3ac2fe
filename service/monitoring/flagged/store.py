"""Flagged images as plain files, which several replicas may share. All methods block.

ROOT/<id>/ holds image.<suffix>, record.json and, after feedback, label.json. A folder appears and
goes by one rename, so no lock between processes is needed. Nothing else in ROOT is touched.
"""

import os
import re
import secrets
import shutil
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

from pydantic import TypeAdapter

from ....models.base.errors import SettingsError
from ....models.prediction_ids import read_id
from .records import Entry, Record, Selection, TrueLabel

_RECORD, _LABEL = "record.json", "label.json"
_LABEL_JSON = TypeAdapter(TrueLabel)
_TEMPORARY = re.compile(r"\.flagged-[0-9a-f]{16}")
_ABANDONED_SECONDS = 600


class Store:
    def __init__(self, root: Path, *, max_bytes: int, max_images: int, retention: float) -> None:
        self._root = root
        self._max_bytes, self._max_images, self._retention = max_bytes, max_images, retention
        self._lock = threading.Lock()  # guards the three below; metrics only read the last two
        self._entries: dict[str, Entry] = {}  # the oldest first
        self.images = self.size = 0
        try:
            root.mkdir(mode=0o700, parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=root).close()
        except OSError as error:
            raise SettingsError(
                f"Flagged images cannot be written to {root}: {error.strerror}. "
                "Give --flagged-dir a writable folder."
            ) from None

    def add(self, record: Record, image: bytes) -> bool:
        """Makes room by removing the oldest. False for an image that could never fit."""
        text = record.model_dump_json().encode()
        entry = _entry(record.result["id"], record, len(image) + len(text))
        if entry.size > self._max_bytes:
            return False
        partial = self._temporary_name()
        with self._lock:
            self._trim(images=1, size=entry.size)
            try:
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
            self._root.mkdir(mode=0o700, exist_ok=True)  # Deleting it is one way to empty it.
            names = os.listdir(self._root)  # noqa: PTH208 (thousands of Path objects are slow)
            found = (self._entries.get(name) or self._adopt(name) for name in names)
            self._entries = {entry.id: entry for entry in sorted(filter(None, found))}
            self.images = len(self._entries)
            self.size = sum(entry.size for entry in self._entries.values())
            self._trim()

    def select(self, selection: Selection) -> list[Entry]:
        """The newest first."""
        self.refresh()
        with self._lock:
            return list(filter(selection.takes, reversed(self._entries.values())))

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

    def set_label(self, id: str, label: TrueLabel) -> bool:
        """Whether the image is here."""
        partial = self._file(id, self._temporary_name().name)
        try:
            partial.write_bytes(_LABEL_JSON.dump_json(label))
            partial.replace(self._file(id, _LABEL))
        except FileNotFoundError:
            return False
        finally:
            partial.unlink(missing_ok=True)
        return True

    def delete(self, id: str) -> bool:
        """Whether the image was here."""
        with self._lock:
            return read_id(id) is not None and self._remove(id)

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

    def _trim(self, *, images: int = 0, size: int = 0) -> None:
        while oldest := next(iter(self._entries.values()), None):
            fits = self.images + images <= self._max_images and self.size + size <= self._max_bytes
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
    return Entry(record.time.timestamp(), id, size, model, version, record.source)
