"""The store's files, which several replicas may share.

    ROOT/images/<id>/    image.<suffix> and record.json; later marks.json, label.json and `counted`
    ROOT/images/<key>/   gap.json and marks.json, in place of a deleted image of the sample
    ROOT/set-aside/      folders that cannot be read
    ROOT/changes         the lock, and a ring of the latest ids that any replica has changed
    ROOT/counted         hashes of the latest ids with feedback, also of images that are not here

A folder appears and goes by one rename. Nothing else in ROOT is touched.
"""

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
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from pydantic import TypeAdapter

from ....models.results import read_id
from .records import Entry, KeptFor, Marks, Record, TrueLabel

logger = logging.getLogger(__name__)

_RECORD, _LABEL, _COUNTED = "record.json", "label.json", "counted"
_MARKS, _GAP = "marks.json", "gap.json"
# What is wrong with one folder, and not with the volume.
_UNREADABLE = (
    ValueError,
    FileNotFoundError,
    NotADirectoryError,
    IsADirectoryError,
    PermissionError,
)

_NAME = re.compile(r"[0-9a-f]{64}")
_LABEL_JSON, _GAP_JSON = TypeAdapter(TrueLabel), TypeAdapter(Entry)
_GAP_FIELDS = Entry._fields.index("id")
_LONGEST_TEXT = 4096

_HEADER = struct.Struct(">8sQ")  # which ring this is, and how many changes it has had
_RING, _ID_BYTES = 8192, 32
_BUCKETS, _WAYS, _HASH_BYTES = 8192, 16, 8

# Of version 0.1: its folders, and what it left half written.
_OLD_FOLDERS: dict[KeptFor, str] = {"sample": "sample", "review": "review", "flagged": ""}
_OLD_TEMPORARY = re.compile(r"\.flagged-[0-9a-f]{16}")


class Folder:
    """All but `record` need the lock."""

    def __init__(self, root: Path) -> None:
        self.root, self.images, self._aside = root, root / "images", root / "set-aside"
        self._work = root / "images/.work"
        self._thread_lock = threading.Lock()
        self._ring, self._token, self._changes = -1, b"", 0

    @contextmanager
    def locked(self) -> Iterator[set[str] | None]:
        """Gives the ids that others have changed since the last time, or None if any may have."""
        with self._thread_lock:
            self.root.mkdir(mode=0o700, exist_ok=True)  # Deleting it is one way to empty it.
            # Opened anew, as only then does a network file system show what others wrote.
            with _open(self.root / "changes", os.O_RDWR) as self._ring:
                fcntl.flock(self._ring, fcntl.LOCK_EX)
                self.images.mkdir(mode=0o700, exist_ok=True)
                yield self._news()

    def forget(self) -> None:
        """The next look is at everything."""
        self._token = b""

    def announce(self, id: str) -> None:
        """Before the change, so that a kill cannot hide one from the others."""
        os.pwrite(self._ring, bytes.fromhex(id), _place(self._changes))
        os.pwrite(self._ring, _HEADER.pack(self._token, self._changes + 1), 0)
        self._changes += 1

    def names(self) -> set[str]:
        """It also clears what a kill left half written or half deleted."""
        shutil.rmtree(self._work, ignore_errors=True)
        return set(filter(_NAME.fullmatch, _list_folder(self.images)))

    def read(self, id: str) -> Entry | None:
        """None if it is gone, or has just been set aside."""
        folder = self.images / id
        try:
            files = os.listdir(folder)  # noqa: PTH208
            marks = _read_marks(folder) if _MARKS in files else Marks()
            if _GAP in files:
                gap = _GAP_JSON.validate_json((folder / _GAP).read_bytes())
                return gap._replace(id=id, marks=marks)
            record, text, size = _read_record(folder)
            label = _read_label(folder) if _LABEL in files else None
            return entry_of(record, text, size)._replace(id=id, label=label, marks=marks)
        except _UNREADABLE:
            if folder.exists():
                self.announce(id)
                self.set_aside(folder)
            return None

    def record(self, entry: Entry) -> Record | None:
        with suppress(FileNotFoundError, ValueError):
            text = entry.text or (self.images / entry.id / _RECORD).read_bytes()
            return Record.model_validate_json(text)
        return None

    def add(self, id: str, record: Record, text: bytes, image: bytes) -> None:
        self._create(id, {f"image.{record.suffix}": image, _RECORD: text})

    def add_gap(self, entry: Entry) -> Entry:
        """It has nothing of the image, its name or its label. Its id sorts as the image's did."""
        text = json.dumps(dict(zip(Entry._fields[:_GAP_FIELDS], entry, strict=False))).encode()
        id = entry.id[:8] + secrets.token_hex(_ID_BYTES - 4)
        gap = _GAP_JSON.validate_json(text)._replace(id=id, marks=entry.marks)
        self._create(gap.id, {_GAP: text, _MARKS: entry.marks.model_dump_json().encode()})
        return gap

    def write_marks(self, id: str, marks: Marks) -> None:
        self.announce(id)
        _replace_file(self.images / id / _MARKS, marks.model_dump_json().encode())

    def was_counted(self, id: str) -> bool:
        return (self.images / id / _COUNTED).exists()

    def write_label(self, id: str, label: TrueLabel | None) -> None:
        """With its image, it is on the disk itself on return. Announce it first."""
        folder = self.images / id
        if label:
            for file in (*folder.glob("image.*"), folder / _RECORD):
                flush(file)
            _replace_file(folder / _LABEL, _LABEL_JSON.dump_json(label), durable=True)
        else:
            (folder / _COUNTED).touch(0o600)
            (folder / _LABEL).unlink(missing_ok=True)
        flush(folder)

    def note_feedback(self, id: str, label: TrueLabel | None) -> tuple[bool, bool]:
        """Whether the id had feedback before, and whether that was the same."""
        key, value = _hash(id), _hash(repr(label.identity) if label else "")
        width = 2 * _HASH_BYTES
        start = int.from_bytes(key) % _BUCKETS * _WAYS * width
        with _open(self.root / _COUNTED, os.O_RDWR) as file:
            bucket = os.pread(file, _WAYS * width, start)
            slots = [bucket[at : at + width] for at in range(0, len(bucket), width)]
            others = [slot for slot in slots if not slot.startswith(key)]
            is_known = len(others) < len(slots)
            if label or is_known:
                os.pwrite(file, b"".join([key + value, *others[: _WAYS - 1]]), start)
        return is_known, key + value in slots

    def remove(self, id: str) -> None:
        self.announce(id)
        self.discard(self.images / id)

    def discard(self, folder: Path) -> None:
        shutil.rmtree(self._work, ignore_errors=True)
        with suppress(FileNotFoundError):
            folder.rename(self._work)
            shutil.rmtree(self._work)

    def set_aside(self, folder: Path) -> None:
        self._aside.mkdir(mode=0o700, exist_ok=True)
        place = self._aside / f"{folder.name}-{secrets.token_hex(4)}"
        folder.rename(place)
        logger.error("A kept image cannot be read, and is set aside as %s", place)

    def count_set_aside(self) -> int:
        return len(_list_folder(self._aside))

    def remove_set_aside(self, ids: set[str]) -> None:
        """The damaged copies of images that a person deletes."""
        for name in _list_folder(self._aside):
            if name.partition("-")[0] in ids:
                self.discard(self._aside / name)

    def _create(self, id: str, files: dict[str, bytes]) -> None:
        self.announce(id)
        try:
            shutil.rmtree(self._work, ignore_errors=True)
            self._work.mkdir(mode=0o700)
            for name, content in files.items():
                _write(self._work / name, content)
            self._work.rename(self.images / id)
        except OSError:
            shutil.rmtree(self._work, ignore_errors=True)
            raise

    def _news(self) -> set[str] | None:
        if os.fstat(self._ring).st_size < _place(_RING - 1) + _ID_BYTES:
            # At its full size, so that a full disk can still be emptied.
            os.pwrite(self._ring, secrets.token_bytes(8) + bytes(8 + _RING * _ID_BYTES), 0)
        token, seen = self._token, self._changes
        self._token, self._changes = _HEADER.unpack(os.pread(self._ring, _HEADER.size, 0))
        if token != self._token or not 0 <= self._changes - seen <= _RING:
            return None
        return {
            os.pread(self._ring, _ID_BYTES, _place(at)).hex() for at in range(seen, self._changes)
        }


def entry_of(record: Record, text: bytes, image_size: int) -> Entry:
    result = record.result
    return Entry(
        time=record.time.timestamp(),
        model=result["model"],
        version=result["version"],
        source=record.source,
        head=record.head or result["version"],
        decision=result["decision"],
        sample_rate=record.sample_rate,
        source_had_changed=record.source_had_changed,
        lot=int(result["id"][:8], 16) / 16**8,
        id=result["id"],
        kept_for=tuple(sorted(record.kept_for)),
        size=image_size + len(text),
        input_hash=hash(result["input"]),
        guess=result["label"],
        text=text if len(text) <= _LONGEST_TEXT else None,
    )


def _read_record(folder: Path) -> tuple[Record, bytes, int]:
    """With its text, and the size of its image."""
    text = (folder / _RECORD).read_bytes()
    record = Record.model_validate_json(text)
    if not (size := (folder / f"image.{record.suffix}").stat().st_size):
        raise ValueError("A power cut has emptied the image.")
    return record, text, size


def _read_label(folder: Path) -> TrueLabel:
    label = _LABEL_JSON.validate_json((folder / _LABEL).read_bytes())
    written = label.time or datetime.fromtimestamp((folder / _LABEL).stat().st_mtime, UTC)
    return replace(label, time=written)


def _replace_file(path: Path, content: bytes, *, durable: bool = False) -> None:
    partial = path.with_name(".partial")
    try:
        _write(partial, content)
        if durable:
            flush(partial)
        partial.replace(path)
    except OSError:
        partial.unlink(missing_ok=True)
        raise


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _list_folder(path: Path) -> list[str]:
    with suppress(FileNotFoundError, NotADirectoryError):
        return os.listdir(path)  # noqa: PTH208 (thousands of Path objects are slow)
    return []


def _read_marks(folder: Path) -> Marks:
    try:
        return Marks.model_validate_json((folder / _MARKS).read_bytes())
    except ValueError:  # Torn by a power cut. The label is whole, but may have been picked.
        return Marks(has_outlived=True)


def _write(path: Path, content: bytes) -> None:
    with _open(path, os.O_WRONLY | os.O_TRUNC) as file, open(file, "wb", closefd=False) as stream:
        stream.write(content)


@contextmanager
def _open(path: Path, flags: int) -> Iterator[int]:
    descriptor = os.open(path, flags | os.O_CREAT, 0o600)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _place(change: int) -> int:
    return _HEADER.size + change % _RING * _ID_BYTES


def _hash(text: str) -> bytes:
    return hashlib.blake2b(text.encode(), digest_size=_HASH_BYTES).digest()


def migrate(folder: Folder, sample_rate: float) -> None:
    """Under the lock, move in the images of version 0.1.

    It kept a copy for each reason to keep one. One copy takes in what the others know, and moves;
    only then do they go. So after a kill, the same steps finish the work. Their rate was not
    recorded, so it is taken to be today's.
    """
    copies = defaultdict[str, dict[KeptFor, Path]](dict)
    for kind, name in _OLD_FOLDERS.items():
        for path in (folder.root / name / each for each in _list_folder(folder.root / name)):
            if read_id(path.name) and path.is_dir():
                copies[path.name][kind] = path
            elif _OLD_TEMPORARY.fullmatch(path.name):
                folder.discard(path)
    if copies:
        logger.info("Moving %d kept images into %s", len(copies), folder.images)
    for id, paths in copies.items():
        folder.announce(id)
        _merge(folder, id, paths, sample_rate or 1)
    for name in filter(None, _OLD_FOLDERS.values()) if copies else ():
        with suppress(OSError):  # It has somebody's own files, or never was.
            (folder.root / name).rmdir()


def _merge(folder: Folder, id: str, copies: dict[KeptFor, Path], sample_rate: float) -> None:
    target = folder.images / id
    paths = [target] * target.exists() + list(copies.values())
    whole: dict[Path, Record] = {}
    labels: list[TrueLabel] = []
    for path in paths:
        with suppress(*_UNREADABLE):
            if (path / _LABEL).exists():
                labels.append(_read_label(path))
            whole[path] = _read_record(path)[0]
    if whole:
        kept, record = next(iter(whole.items()))
        kinds = {*copies, *(record.kept_for if "kept_for" in record.model_fields_set else ())}
        known = record.model_copy(update={"kept_for": sorted(kinds), "sample_rate": sample_rate})
        _replace_file(kept / _RECORD, known.model_dump_json().encode(), durable=bool(labels))
        if labels:
            latest = max(labels, key=lambda label: label.time or 0)
            _replace_file(kept / _LABEL, _LABEL_JSON.dump_json(latest), durable=True)
        if any((path / _COUNTED).exists() for path in paths):
            (kept / _COUNTED).touch()
        for path in (kept, *kept.iterdir()):
            path.chmod(0o700 if path.is_dir() else 0o600)
        if kept != target:
            if target.exists():
                folder.set_aside(target)
            kept.rename(target)
        if labels:
            for path in (target / f"image.{record.suffix}", target, folder.images):
                flush(path)
    for path in copies.values():
        if path in whole:
            folder.discard(path)
        else:
            folder.set_aside(path)
