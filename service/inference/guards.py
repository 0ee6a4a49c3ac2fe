"""The guard of each source, in a table of fixed size that all of a server's processes share.

A source's slot is found by a hash of the model, the head's version and the source's name. A source
that has changed also has a file in the state folder, from which a restart restores it. A copy in
the flagged store does the same for a replica that is new.

No number of names escapes. Only a trusted source gives up its slot, and one that finds no slot is
in doubt. New names answer to the stream of `NEW_NAMES`.
"""

import fcntl
import hashlib
import logging
import math
import os
import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from mmap import mmap
from pathlib import Path
from struct import Struct
from typing import NamedTuple, TypeVar

import numpy as np
from pydantic import BaseModel, ValidationError

from ...models.base.arguments import MAX_SOURCE_LENGTH
from ...models.base.choices import GuardState
from ...models.base.processes import MemoryHandle
from ...models.head.guard import CEILING, LIMIT, NEW_NAME_LEVEL, NEW_NAMES, Stream, open_stream
from ...models.io.files import write_file
from ...models.predictor import Predictor
from ...models.results import Prediction, send_to_review

logger = logging.getLogger(__name__)

_BUCKETS, _WAYS = 2048, 8
_SLOT = np.dtype(
    [
        ("key", "u8"),
        ("head", "u8"),
        # `_STREAM` reads these quickly, for each image.
        ("used", "f8"),
        ("changed_since", "f8"),  # 0 for a trusted source, as is the next
        ("over_budget_since", "f8"),
        ("level", "f8"),
        ("repeats", "f8"),
        ("last_class", "i4"),
        ("is_stored", "i4"),  # It has passed the limit itself, and so has a file.
        ("counted_since", "f8"),  # the start of the doubt whose images the next counts
        ("images", "i8"),
    ]
)
_STREAM, _STREAM_OFFSET = Struct("=dddddii"), 16
_NAME = np.dtype(f"U{MAX_SOURCE_LENGTH}")
TABLE_BYTES = _BUCKETS * _WAYS * (_SLOT.itemsize + _NAME.itemsize)

# After so long with no image, its version, its camera or its replica is gone. A slot may then be
# reused whatever its state, and the store's copy is deleted.
_ABANDONED_SECONDS = 90 * 24 * 3600
_SILENT_SECONDS = 24 * 3600
# So often, the time of a source's last image goes on its files, for a restart to read.
_TOUCH_SECONDS = 3600


class SourceKey(NamedTuple):
    model: str
    head: str  # the version of the head that answers for this source
    source: str

    @classmethod
    def of(cls, predictor: Predictor, source: str) -> "SourceKey":
        return cls(predictor.name, predictor.head_version(source), source)

    @property
    def file_name(self) -> str:
        return f"{_hash(*self):016x}.json"


class Doubt(NamedTuple):
    state: GuardState
    since: float  # in seconds from the epoch
    is_silent: bool = False  # for a day


class SourceFile(BaseModel):
    """Since when a source has been in doubt."""

    format_version: int = 1
    key: SourceKey
    since: float


File = TypeVar("File", bound=SourceFile)


def read_source_files(folder: Path | None, kind: type[File]) -> Iterator[tuple[File, float]]:
    """Each with the time of its source's last image."""
    for path in folder.glob("*.json") if folder else ():
        try:
            yield kind.model_validate_json(path.read_bytes()), path.stat().st_mtime
        except (OSError, ValidationError):
            logger.warning("The state file %s cannot be read, and is passed over", path)


def write_source_file(folder: Path | None, key: SourceKey, content: SourceFile | None) -> None:
    """With no `content`, the source's file is deleted. A failure is only logged."""
    if folder is None:
        return
    try:
        if content:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_file(folder / key.file_name, content.model_dump_json().encode())
        else:
            (folder / key.file_name).unlink(missing_ok=True)
    except OSError as error:
        logger.error(
            "A restart would lose that: %s cannot be written (%s). Check its volume.",
            *(folder, error.strerror),
        )


class Guards:
    """Can be shared by threads. Each process makes its own, on the same `shared` memory."""

    def __init__(
        self, state_folder: Path | None, burst: float = 1, shared: MemoryHandle | None = None
    ) -> None:
        self.state_folder, self._burst = state_folder, burst
        self._folder = state_folder and state_folder / "guard"
        self._published = set[str]()  # the names of files
        self._inherited: dict[SourceKey, float] = {}  # with the time of the source's last image
        self._memory = shared.open() if shared else mmap(-1, TABLE_BYTES)
        self._slots = np.frombuffer(self._memory, _SLOT, _BUCKETS * _WAYS)
        self._names = np.frombuffer(self._memory, _NAME, len(self._slots), self._slots.nbytes)
        self._keys = memoryview(self._memory).cast("Q")[:: _SLOT.itemsize // 8]
        self._thread_lock = threading.Lock()
        # The kernel frees this lock when its holder is killed.
        self._process_lock = shared and Path(shared.path).open("rb")  # noqa: SIM115
        if self._process_lock:
            weakref.finalize(self, self._process_lock.close)

    def restore(self) -> None:
        """Take up the doubts of the server's last run."""
        for stored, used in read_source_files(self._folder, SourceFile):
            with self._locked():
                self._set_changed(stored.key, stored.since, used)

    def inherit(self, shared: Path) -> None:
        """With no past of its own, as in a new pod, take up what other replicas have published."""
        if not (self._folder and self._folder.exists()):
            for stored, used in read_source_files(shared, SourceFile):
                with self._locked():
                    self._set_changed(stored.key, stored.since, used)
                self._inherited[stored.key] = used

    def publish(self, shared: Path) -> None:
        """Copy its doubts there, and remove ended and abandoned ones. It waits for that disk."""
        self._follow_inherited(shared)
        own, copies = _last_images(self._folder), _last_images(shared)
        ended, abandoned = self._published - own.keys(), time.time() - _ABANDONED_SECONDS
        for name, used in copies.items():
            if name in ended or used < abandoned:
                (shared / name).unlink(missing_ok=True)
        for name, used in own.items():
            if self._folder and used > copies.get(name, abandoned):
                shared.mkdir(mode=0o700, exist_ok=True)
                with suppress(FileNotFoundError):  # That doubt has just ended.
                    write_file(shared / name, (self._folder / name).read_bytes(), concurrent=True)
                    os.utime(shared / name, (used, used))
        self._published = set(own)

    def judge(
        self, predictor: Predictor, source: str, results: Sequence[Prediction], *, counts: bool
    ) -> None:
        """Send a source's next results to review while it is in doubt.

        Without `counts`, they follow the source's state and leave it as it is.
        """
        key = SourceKey.of(predictor, source)
        with self._locked():
            if counts:
                states = self._add(predictor, key, results)
            else:
                states: list[GuardState] = [self.doubt(key).state] * len(results)
        for result, state in zip(results, states, strict=True):
            send_to_review(result, state)

    def judge_job(self, predictor: Predictor, source: str, result: Prediction) -> None:
        """Only a failed audit reaches a job, which has its own guard against changed images."""
        with self._locked():
            state = self.doubt(SourceKey.of(predictor, source)).state
        if state == "errors_over_budget":
            send_to_review(result, state)

    def set_over_budget(self, key: SourceKey, since: float | None, used: float = 0) -> None:
        """`used` is the time of its last image, where it is restored from a file."""
        with self._locked():
            if (index := self._claim(key) if since else self._find(key)) is not None:
                self._slots[index]["over_budget_since"] = since or 0
                self._slots[index]["used"] = used or self._slots[index]["used"]

    def changed_since(self, key: SourceKey) -> float:
        """0 while its images are usual, whatever the audit says."""
        return 0 if (index := self._find(key)) is None else self._read(index)[1]

    def is_among_first(self, key: SourceKey, limit: int) -> bool:
        """Counts an image. Whether its source is in doubt, and has had at most `limit` since."""
        if not self.doubt(key).since:
            return False
        with self._locked():
            if (index := self._find(key)) is None:
                return False
            slot, since = self._slots[index], self._doubt_at(index).since
            slot["images"] = slot["images"] + 1 if slot["counted_since"] == since else 1
            slot["counted_since"] = since
            return bool(slot["images"] <= limit)

    def doubt(self, key: SourceKey) -> Doubt:
        index = self._find(key)
        return Doubt("trusted", 0) if index is None else self._doubt_at(index)

    def doubts(self, predictor: Predictor) -> dict[str, Doubt]:
        """Each source that this version does not trust, the longest in doubt first."""
        heads = [_hash(predictor.name, head) for head in predictor.head_versions]
        slots, found = self._slots, {}
        is_held = (slots["changed_since"] > 0) | (slots["over_budget_since"] > 0)
        is_of_version = np.isin(slots["head"], np.array(heads, np.uint64))
        for index in np.flatnonzero(is_held & is_of_version).tolist():
            source = str(self._names[index])
            if source != NEW_NAMES and self._keys[index] == _hash(*SourceKey.of(predictor, source)):
                found[source] = self._doubt_at(index)
        return dict(sorted(found.items(), key=lambda entry: entry[1].since))

    def _follow_inherited(self, shared: Path) -> None:
        """A doubt becomes its own with the source's first image. Until then, the others end it."""
        for key, used in list(self._inherited.items()):
            is_published = (shared / key.file_name).exists()
            with self._locked():
                if (index := self._find(key)) is None or self._read(index)[0] == used:
                    if is_published:
                        continue
                    self._set_changed(key, 0, used)
                elif since := self.changed_since(key):
                    write_source_file(self._folder, key, SourceFile(key=key, since=since))
                else:
                    self._published.add(key.file_name)  # so that it is taken back
            del self._inherited[key]

    def _set_changed(self, key: SourceKey, since: float, used: float) -> None:
        """A `since` of 0 ends the doubt."""
        if (index := self._claim(key)) is not None:
            stream = Stream(True, CEILING) if since else Stream()
            self._write(index, stream, since, self._read(index)[2], is_stored=since > 0)
            self._slots[index]["used"] = used

    def _add(
        self, predictor: Predictor, key: SourceKey, results: Sequence[Prediction]
    ) -> list[GuardState]:
        if (index := self._find(key)) is None:
            new_names = key._replace(source=NEW_NAMES)
            stream = open_stream(
                key.source,
                predictor.source_heads,
                lambda: self._add(predictor, new_names, results[:1]) != ["trusted"],
            )
            if (index := self._claim(key)) is None:
                return ["source_changed"] * len(results)
            if stream.has_changed:
                self._write(index, stream, time.time(), 0, is_stored=False)
        used, since, over_budget, level, repeats, last_class, was_stored = self._read(index)
        if (was_stored or over_budget) and used // _TOUCH_SECONDS != time.time() // _TOUCH_SECONDS:
            self._touch(key)
        stream = Stream(since > 0, level, last_class, repeats)
        test = predictor.change_test(key.source)
        states: list[GuardState] = []
        is_stored = bool(was_stored)
        for result in results:
            has_changed = test.add(stream, result["class_index"], result["ood_score"], self._burst)
            since = (since or time.time()) if has_changed else 0
            is_stored = has_changed and (is_stored or stream.level > LIMIT)
            states.append(_state(since, over_budget))
        if is_stored != was_stored:
            self._store(key, since)
        self._write(index, stream, since, over_budget, is_stored)
        return states

    def _doubt_at(self, index: int) -> Doubt:
        used, changed, over_budget, *_ = self._read(index)
        is_silent = time.time() - used > _SILENT_SECONDS
        return Doubt(_state(changed, over_budget), over_budget or changed, is_silent)

    def _find(self, key: SourceKey) -> int | None:
        number = _hash(*key)
        for index in _bucket(number):
            if self._keys[index] == number:
                return index
        return None

    def _claim(self, key: SourceKey) -> int | None:
        """Its own slot, or the one with least to remember. None if all of its bucket are held."""
        if (index := self._find(key)) is not None:
            return index
        abandoned = time.time() - _ABANDONED_SECONDS

        def worth(index: int) -> tuple[float, float]:
            used, _, over_budget, level, *_, is_stored = self._read(index)
            if used < abandoned:
                return -1, used
            return math.inf if is_stored or over_budget else level > NEW_NAME_LEVEL, used

        index = min(_bucket(_hash(*key)), key=worth)
        if worth(index)[0] == math.inf:
            return None
        if self._slots[index]["is_stored"] and self._folder:
            with suppress(OSError):
                (self._folder / f"{self._keys[index]:016x}.json").unlink()
        self._slots[index] = (_hash(*key), _hash(*key[:2]), time.time(), 0, 0, 0, 0, -1, 0, 0, 0)
        self._names[index] = key.source
        return index

    def _read(self, index: int) -> tuple[float, float, float, float, float, int, int]:
        return _STREAM.unpack_from(self._memory, index * _SLOT.itemsize + _STREAM_OFFSET)

    def _write(
        self, index: int, stream: Stream, since: float, over_budget: float, is_stored: bool
    ) -> None:
        values = (since, over_budget, stream.level, stream.repeats, stream.last_class, is_stored)
        offset = index * _SLOT.itemsize + _STREAM_OFFSET
        _STREAM.pack_into(self._memory, offset, time.time(), *values)

    def _touch(self, key: SourceKey) -> None:
        for kind in ("guard", "audit") if self.state_folder else ():
            with suppress(OSError):  # It has one of the two files, or both.
                os.utime(f"{self.state_folder}/{kind}/{key.file_name}")

    def _store(self, key: SourceKey, since: float) -> None:
        """Before any caller hears of it, so that not even a kill undoes it."""
        whose = "New sources" if key.source == NEW_NAMES else f"Source {key.source!r}"
        if since:
            logger.warning("%s of %s: the images have changed", whose, key.model)
        else:
            logger.info("%s of %s: the images are usual again", whose, key.model)
        write_source_file(self._folder, key, SourceFile(key=key, since=since) if since else None)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with self._thread_lock:
            if self._process_lock:
                fcntl.flock(self._process_lock, fcntl.LOCK_EX)
            try:
                yield
            finally:
                if self._process_lock:
                    fcntl.flock(self._process_lock, fcntl.LOCK_UN)


def _last_images(folder: Path | None) -> dict[str, int]:
    """By the name of each source's file. In whole seconds, since some disks keep no more."""
    times = {}
    for path in folder.glob("*.json") if folder else ():
        with suppress(FileNotFoundError):
            times[path.name] = int(path.stat().st_mtime)
    return times


def _state(changed_since: float, over_budget_since: float) -> GuardState:
    if over_budget_since:
        return "errors_over_budget"
    return "source_changed" if changed_since else "trusted"


def _bucket(number: int) -> range:
    first = number % _BUCKETS * _WAYS
    return range(first, first + _WAYS)


@lru_cache(1024)
def _hash(*parts: str) -> int:
    return int.from_bytes(hashlib.blake2b("\0".join(parts).encode(), digest_size=8).digest())
