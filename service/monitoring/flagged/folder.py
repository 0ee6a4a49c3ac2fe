"""The store's files, which several replicas may share, and the table that follows them.

    ROOT/images/<id>/    image.<suffix> and record.json; later marks.json and label.json
    ROOT/images/<key>/   gap.json and marks.json, in place of a deleted image of the sample
    ROOT/set-aside/      folders that cannot be read
    ROOT/changes         the lock, and a ring of the latest ids that any replica has changed
    ROOT/counted         hashes of the latest ids with feedback, also of images that are not here
    ROOT/guard/          the sources that a replica has found changed: see `Guards.publish`

A folder appears and goes by one rename. Nothing else in ROOT is touched.
"""

import errno
import fcntl
import hashlib
import json
import logging
import os
import re
import secrets
import shutil
import struct
import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import IO, Any

from pydantic import TypeAdapter

from ....models.results import read_id
from .records import Entry, KeptFor, Marks, Record, Table, TrueLabel

logger = logging.getLogger(__name__)

_RECORD, _LABEL, _MARKS, _GAP = "record.json", "label.json", "marks.json", "gap.json"
# What is wrong with one folder, and not with the volume.
_UNREADABLE = ValueError, FileNotFoundError, NotADirectoryError, IsADirectoryError, PermissionError
_NAME = re.compile(r"[0-9a-f]{64}")
_LABEL_JSON, _GAP_JSON = TypeAdapter(TrueLabel), TypeAdapter(Entry)
_GAP_FIELDS = Entry._fields[: Entry._fields.index("id")]
_FLUSHING_THREADS = 8  # A disk flushes several files in the time of one.

_HEADER = struct.Struct(">8sQ")  # which ring this is, and how many changes it has had
_RING, _ID_BYTES = 8192, 32
_BUCKETS, _WAYS, _HASH_BYTES = 8192, 16, 8

# Of version 0.1: its folders, and what it left half written.
_OLD_FOLDERS: dict[KeptFor, str] = {"sample": "sample", "review": "review", "flagged": ""}
_OLD_TEMPORARY = re.compile(r"\.flagged-[0-9a-f]{16}")


class Folder:
    """All but `record` and `image` need `locked`. The table changes only under that lock."""

    def __init__(self, root: Path, sample_rate: float) -> None:
        """Version 0.1 recorded no rate, so its images are taken to have `sample_rate`."""
        self._root, self._images, self._aside = root, root / "images", root / "set-aside"
        self._work, self._sample_rate = root / "images/.work", sample_rate or 1
        self._thread_lock = threading.Lock()
        self._ring, self._seen = -1, (b"", 0)  # the open file, and the header that the table is at
        self.table, self.set_aside = Table(), 0

    @contextmanager
    def locked(self, timeout: float = -1) -> Iterator[None]:
        """It first brings the table up to date with other replicas."""
        if not self._thread_lock.acquire(timeout=timeout):
            raise TimeoutError(errno.ETIMEDOUT, f"its disk has been busy for {timeout:g} s")
        try:
            self._root.mkdir(mode=0o700, exist_ok=True)  # Deleting it is one way to empty it.
            # Opened anew, as only then does a network file system show what others wrote.
            with _open(self._root / "changes") as file:
                self._ring = file.fileno()
                fcntl.flock(self._ring, fcntl.LOCK_EX)
                self._images.mkdir(mode=0o700, exist_ok=True)
                self._catch_up()
                yield
                self._seen = self._header()  # After a failure, our own changes are read again.
        finally:
            self._thread_lock.release()

    def rescan(self) -> None:
        """For what people have changed by hand."""
        self._load(self._names() ^ self.table.ids())
        self.set_aside = len(_list_folder(self._aside))

    def record(self, id: str) -> Record | None:
        """The id must come from the table, since it becomes a path."""
        with suppress(FileNotFoundError, ValueError):
            return Record.model_validate_json((self._images / id / _RECORD).read_bytes())
        return None

    def image(self, id: str, record: Record) -> bytes | None:
        with suppress(FileNotFoundError):
            return (self._images / id / record.file_name).read_bytes()
        return None

    def add(self, record: Record, image: bytes) -> None:
        files = {record.file_name: image, _RECORD: record.model_dump_json().encode()}
        self._create(Entry.of(record, sum(map(len, files.values()))), files)

    def mark(self, id: str, **marks: Any) -> None:
        if entry := self.table.get(id):
            changed = entry.marks.model_copy(update=marks)
            if changed != entry.marks:
                self._announce(id)
                _replace_file(self._images / id / _MARKS, changed.model_dump_json().encode())
                self.table.put(entry._replace(marks=changed))

    def write_labels(self, labels: Mapping[str, TrueLabel | None]) -> dict[str, BaseException]:
        """Gives the failures. The others are on the disk itself, with their images."""
        if not labels:
            return {}
        for id in labels:
            self._announce(id)
        with ThreadPoolExecutor(_FLUSHING_THREADS) as pool:
            writes = {id: pool.submit(_write_label, self._images / id, labels[id]) for id in labels}
        self._load(set(labels))
        _flush(self._images)
        return {id: error for id, write in writes.items() if (error := write.exception())}

    def note_feedback(self, id: str, label: TrueLabel | None) -> tuple[bool, bool]:
        """Whether the id had feedback before, and whether that was the same."""
        key, value = _hash(id), _hash(repr(label.identity) if label else "")
        width = 2 * _HASH_BYTES
        start = int.from_bytes(key) % _BUCKETS * _WAYS * width
        with _open(self._root / "counted") as file:
            bucket = os.pread(file.fileno(), _WAYS * width, start)
            slots = [bucket[at : at + width] for at in range(0, len(bucket), width)]
            others = [slot for slot in slots if not slot.startswith(key)]
            is_known = len(others) < len(slots)
            if label or is_known:
                os.pwrite(file.fileno(), b"".join([key + value, *others[: _WAYS - 1]]), start)
        return is_known, key + value in slots

    def remove(self, id: str, *, leaves_gap: bool) -> None:
        """A gap has nothing of the image, its name or its label. Its id sorts like the old."""
        entry = self.table.get(id)
        self._announce(id)
        self._discard(self._images / id)  # First, so that a full disk has room for the gap.
        self.table.drop(id)
        if entry and leaves_gap:
            fields = {name: getattr(entry, name) for name in _GAP_FIELDS}
            gap = Entry(**fields, id=id[:8] + secrets.token_hex(_ID_BYTES - 4), marks=entry.marks)
            marks = entry.marks.model_dump_json().encode()
            self._create(gap, {_GAP: json.dumps(fields).encode(), _MARKS: marks})

    def finish_deletion(self, ids: set[str]) -> None:
        """What a person deletes takes its damaged copies along, and a power cut restores none."""
        for name in _list_folder(self._aside):
            if name.partition("-")[0] in ids:
                self._discard(self._aside / name)
        _flush(self._images)

    def _header(self) -> tuple[bytes, int]:
        return _HEADER.unpack(os.pread(self._ring, _HEADER.size, 0))

    def _announce(self, id: str) -> None:
        """Before the change, so that a kill cannot hide one from the others."""
        token, changes = self._header()
        os.pwrite(self._ring, bytes.fromhex(id), _place(changes))
        os.pwrite(self._ring, _HEADER.pack(token, changes + 1), 0)

    def _catch_up(self) -> None:
        if os.fstat(self._ring).st_size < _place(_RING - 1) + _ID_BYTES:
            # At its full size, so that a full disk can still be emptied.
            os.pwrite(self._ring, secrets.token_bytes(8) + bytes(8 + _RING * _ID_BYTES), 0)
        (token, changes), (seen_token, seen) = self._header(), self._seen
        if token == seen_token and 0 <= changes - seen <= _RING:
            places = map(_place, range(seen, changes))
            self._load({os.pread(self._ring, _ID_BYTES, at).hex() for at in places})
        else:
            self._load(self._names() | self.table.ids())
            self._migrate()
        self._seen = self._header()

    def _names(self) -> set[str]:
        """It also clears what a kill left half written or half deleted."""
        shutil.rmtree(self._work, ignore_errors=True)
        return set(filter(_NAME.fullmatch, _list_folder(self._images)))

    def _load(self, ids: set[str]) -> None:
        for id in ids:
            try:
                self.table.put(_read_entry(self._images / id))
            except _UNREADABLE:
                self.table.drop(id)
                if (self._images / id).exists():
                    self._announce(id)
                    self._set_aside(self._images / id)

    def _create(self, entry: Entry, files: dict[str, bytes]) -> None:
        self._announce(entry.id)
        shutil.rmtree(self._work, ignore_errors=True)
        try:
            self._work.mkdir(mode=0o700)
            for name, content in files.items():
                _write(self._work / name, content)
            self._work.rename(self._images / entry.id)
        except OSError:
            shutil.rmtree(self._work, ignore_errors=True)
            raise
        self.table.put(entry)

    def _discard(self, folder: Path) -> None:
        shutil.rmtree(self._work, ignore_errors=True)
        with suppress(FileNotFoundError):
            folder.rename(self._work)
            shutil.rmtree(self._work)

    def _set_aside(self, folder: Path) -> None:
        self._aside.mkdir(mode=0o700, exist_ok=True)
        place = folder.rename(self._aside / f"{folder.name}-{secrets.token_hex(4)}")
        self.set_aside += 1
        logger.error("A kept image cannot be read, and is set aside as %s", place)

    def _migrate(self) -> None:
        """Version 0.1 kept a copy of an image for each reason to keep it.

        The copies go only once the image is in its new place, so after a kill this starts again.
        """
        images = defaultdict[str, dict[Path, KeptFor]](dict)
        for kind, name in _OLD_FOLDERS.items():
            for path in (self._root / name / each for each in _list_folder(self._root / name)):
                if read_id(path.name) and path.is_dir():
                    images[path.name][path] = kind
                elif _OLD_TEMPORARY.fullmatch(path.name):
                    self._discard(path)
        if images:
            logger.info("Moving %d kept images into %s", len(images), self._images)
            for id, copies in images.items():
                self._move_in(id, copies)
            for name in ("sample", "review"):
                with suppress(OSError):  # It has somebody's own files, or never was.
                    (self._root / name).rmdir()

    def _move_in(self, id: str, copies: dict[Path, KeptFor]) -> None:
        whole, labels = dict[Path, tuple[Record, bytes]](), list[TrueLabel | None]()
        for path in copies:
            with suppress(*_UNREADABLE):
                labels.append(_read_label(path))
                record, _ = _read_record(path)
                whole[path] = record, (path / record.file_name).read_bytes()
        if whole and not self.table.get(id):
            record, image = next(iter(whole.values()))
            known = {"kept_for": sorted(copies.values()), "sample_rate": self._sample_rate}
            self.add(record.model_copy(update=known), image)
        if entry := self.table.get(id):
            if any((path / "counted").exists() for path in copies):
                self.mark(id, was_counted=True)
            if given := list(filter(None, [entry.label, *labels])):
                latest = max(given, key=lambda label: label.time or 0)
                if failures := self.write_labels({id: latest}):
                    raise failures[id]
        for path in copies:
            if path in whole:
                self._discard(path)
            else:
                self._set_aside(path)


def _read_entry(folder: Path) -> Entry:
    files = os.listdir(folder)  # noqa: PTH208
    try:
        marks = Marks.model_validate_json(
            (folder / _MARKS).read_bytes() if _MARKS in files else "{}"
        )
    except ValueError:  # Torn by a power cut. The label is whole, but may have been picked.
        marks = Marks(has_outlived=True)
    if _GAP in files:
        entry = _GAP_JSON.validate_json((folder / _GAP).read_bytes())
    else:
        entry = Entry.of(*_read_record(folder))
    label = _read_label(folder) if _LABEL in files else None
    return entry._replace(id=folder.name, label=label, marks=marks)


def _read_record(folder: Path) -> tuple[Record, int]:
    """With the bytes that it and its image take."""
    text = (folder / _RECORD).read_bytes()
    record = Record.model_validate_json(text)
    if not (size := (folder / record.file_name).stat().st_size):
        raise ValueError("A power cut has emptied the image.")
    return record, len(text) + size


def _read_label(folder: Path) -> TrueLabel | None:
    if not (file := folder / _LABEL).exists():
        return None
    label = _LABEL_JSON.validate_json(file.read_bytes())
    return replace(label, time=label.time or datetime.fromtimestamp(file.stat().st_mtime, UTC))


def _write_label(folder: Path, label: TrueLabel | None) -> None:
    if label:
        for file in (*folder.glob("image.*"), folder / _RECORD):
            _flush(file)
        _replace_file(folder / _LABEL, _LABEL_JSON.dump_json(label), durable=True)
    else:
        (folder / _LABEL).unlink(missing_ok=True)
    _flush(folder)


def _replace_file(path: Path, content: bytes, *, durable: bool = False) -> None:
    partial = path.with_name(".partial")
    try:
        _write(partial, content)
        if durable:
            _flush(partial)
        partial.replace(path)
    except OSError:
        partial.unlink(missing_ok=True)
        raise


def _write(path: Path, content: bytes) -> None:
    with _open(path, os.O_TRUNC) as file:
        file.write(content)


def _open(path: Path, flags: int = 0) -> IO[bytes]:
    """A missing file is made, for this user alone."""
    return os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT | flags, 0o600), "r+b")


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _list_folder(path: Path) -> list[str]:
    with suppress(FileNotFoundError, NotADirectoryError):
        return os.listdir(path)  # noqa: PTH208 (thousands of Path objects are slow)
    return []


def _place(change: int) -> int:
    return _HEADER.size + change % _RING * _ID_BYTES


def _hash(text: str) -> bytes:
    return hashlib.blake2b(text.encode(), digest_size=_HASH_BYTES).digest()
