"""Jobs on disk. Safe to share between threads.

    jobs.sqlite            a row a job, which alone says what exists and how far it has come
    <id>/archive           the upload, until the job ends
    <id>/results.jsonl     valid up to the row's result_bytes
    <version>.bundle/      the model of unfinished jobs

Files are written before the row that counts them and removed after it, so that a crash leaves
only surplus, which the next start sweeps away.
"""

import errno
import hashlib
import os
import re
import shutil
import sqlite3
import sys
import threading
import time
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO, Any, Literal, get_args

from ...models.base.errors import (
    BundleError,
    LaplaceServeError,
    find_resource_error,
    quoted,
    raise_if_out_of_resources,
)
from ...models.bundle.bundle import MANIFEST, read_manifest
from ...models.predictor import Predictor
from ..base.errors import (
    BundleChangedError,
    DiskFullError,
    JobsUnavailableError,
    StoreBusyError,
    StoreLostError,
    UnknownJobError,
)

State = Literal["queued", "running", "succeeded", "failed", "cancelled"]
STATES: tuple[State, ...] = get_args(State)
_UNFINISHED = "state IN ('queued', 'running')"


_RESERVE_BYTES = 2**18
_JOB_FOLDER = re.compile(r"[0-9a-f]{32}")
_SNAPSHOT_FOLDER = re.compile(r"[0-9a-f]{8}\.(bundle|partial)")

# Step n leads from schema version n to n + 1. Add steps, and never change one that was released.
_MIGRATIONS = (
    """
    CREATE TABLE jobs (
        id TEXT PRIMARY KEY, owner TEXT, input TEXT, model TEXT NOT NULL, version TEXT NOT NULL,
        top_k INTEGER NOT NULL, false_flag_rate REAL NOT NULL,
        images INTEGER NOT NULL, skipped INTEGER NOT NULL,
        created REAL NOT NULL, state TEXT NOT NULL, started REAL, finished REAL,
        error_code TEXT, error_message TEXT,
        next_entry INTEGER NOT NULL, result_bytes INTEGER NOT NULL,
        scored INTEGER NOT NULL, errors INTEGER NOT NULL, flagged INTEGER NOT NULL,
        confidence_sum REAL NOT NULL,
        deaths INTEGER NOT NULL, lone_tries INTEGER NOT NULL, fatal_images INTEGER NOT NULL
    );
    CREATE INDEX jobs_by_owner ON jobs (owner, created);
    CREATE INDEX jobs_by_state ON jobs (state, created);
    """,
    """
    ALTER TABLE jobs ADD COLUMN source TEXT NOT NULL DEFAULT '';
    ALTER TABLE jobs ADD COLUMN stream TEXT NOT NULL DEFAULT '{}';
    """,
)
_FREE_MARGIN_BYTES = 64 * 2**20


@dataclass(frozen=True)
class Job:
    id: str
    owner: str | None
    input: str | None
    model: str
    version: str
    top_k: int
    false_flag_rate: float
    images: int
    skipped: int
    created: float
    source: str = ""
    state: State = "queued"
    started: float | None = None
    finished: float | None = None
    error_code: str | None = None
    error_message: str | None = None

    # These change together, once the results that they count are on disk.
    next_entry: int = 0
    result_bytes: int = 0
    scored: int = 0
    errors: int = 0
    flagged: int = 0
    confidence_sum: float = 0
    stream: str = "{}"  # the guard's, as JSON

    deaths: int = 0  # of the process, while this job ran and since its last result
    lone_tries: int = 0  # how often the next image was begun with no other beside it
    fatal_images: int = 0  # given up because they kill the process

    @property
    def done(self) -> int:
        return self.scored + self.errors


class Store:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(mode=0o700, exist_ok=True)
        self.folder = folder
        self.table_file = folder / "jobs.sqlite"
        self.table = _JobTable(self.table_file)
        self._snapshot_lock = threading.Lock()
        self._drafts: dict[str, str] = {}  # the version of each job that is still arriving
        self.unfinished_orphans: set[str] = set()  # unfinished jobs that no key can ask for

    def archive(self, id: str) -> Path:
        return self.folder / id / "archive"

    def results(self, id: str) -> Path:
        return self.folder / id / "results.jsonl"

    def snapshot(self, version: str) -> Path:
        return self.folder / f"{version}.bundle"

    def scratch(self) -> Path:
        """A name for a passing folder, which `sweep` takes for a job that was never accepted."""
        return self.folder / uuid.uuid4().hex

    def sweep(self) -> None:
        """Only at the start, when no upload is under way."""
        finished = {job.id: job.finished for job in self.table.select("1")}
        for path in self.folder.iterdir():
            if _JOB_FOLDER.fullmatch(path.name) and path.name not in finished:
                shutil.rmtree(path, ignore_errors=True)
            elif finished.get(path.name):
                self.archive(path.name).unlink(missing_ok=True)
        self._drop_unused_snapshots()

    def set_aside_orphans(self, owners: Iterable[str | None]) -> list[Job]:
        """Only at the start. The jobs of anyone else, of which the unfinished will not run."""
        jobs = self.table.select("1")
        unknown, owners = {job.owner for job in jobs}, iter(owners)
        with suppress(StopIteration):
            while unknown:  # No further, since each owner takes a slow hash.
                unknown.discard(next(owners))
        orphans = [job for job in jobs if job.owner in unknown]
        self.unfinished_orphans = {job.id for job in orphans if not job.finished}
        for id in self.unfinished_orphans:
            self.table.update(id, state="queued", lone_tries=0)
        return orphans

    def find(self, id: str, owner: str | None) -> Job:
        for job in self.table.select("id = ? AND owner IS ?", id, owner):
            return job
        raise UnknownJobError(
            f"There is no job {quoted(id)}. It may have expired, been deleted, or been made with "
            "another key. GET /v1/jobs lists yours."
        )

    def is_running(self, id: str) -> bool:
        return bool(self.table.select("id = ? AND state = 'running'", id))

    def newest(self, owner: str | None, limit: int, offset: int) -> list[Job]:
        clauses = "owner IS ? ORDER BY created DESC LIMIT ? OFFSET ?"
        return self.table.select(clauses, owner, limit, offset)

    def next_to_run(self) -> Job | None:
        oldest = self.table.select(
            f"{_UNFINISHED} ORDER BY created LIMIT ?", len(self.unfinished_orphans) + 1
        )
        return next((job for job in oldest if job.id not in self.unfinished_orphans), None)

    def begin_draft(self, predictor: Predictor, copies: Sequence[Path]) -> str:
        """The id of a job to come, with its folder and its model. Follow with `end_draft`."""
        id = uuid.uuid4().hex
        with self._snapshot_lock, full_disk_explained():
            snapshot = self.snapshot(predictor.version)
            if not all((snapshot / n).exists() for n in (MANIFEST, *predictor.manifest.files)):
                shutil.rmtree(snapshot, ignore_errors=True)
                take_snapshot(predictor, snapshot, copies)
            (self.folder / id).mkdir()
            self._drafts[id] = predictor.version
        return id

    def accept(self, job: Job) -> None:
        with full_disk_explained():
            self.results(job.id).touch()
            sync_folders(self.folder / job.id, self.folder)
        self.table.insert(job)

    def end_draft(self, id: str) -> None:
        if not self.table.select("id = ?", id):
            shutil.rmtree(self.folder / id, ignore_errors=True)
        with self._snapshot_lock:
            del self._drafts[id]
        self._drop_unused_snapshots()

    def finish(self, id: str, state: State, error: LaplaceServeError | None = None) -> None:
        """The first end stands."""
        problem = {"error_code": error.code, "error_message": str(error)} if error else {}
        if self.table.update(id, state=state, finished=time.time(), **problem):
            self.archive(id).unlink(missing_ok=True)
            self._drop_unused_snapshots()

    def delete(self, id: str) -> None:
        self.table.delete(id)
        shutil.rmtree(self.folder / id, ignore_errors=True)
        self._drop_unused_snapshots()

    def expire(self, retention: float) -> None:
        for job in self.table.select("coalesce(finished, created) < ?", time.time() - retention):
            if job.finished or job.id in self.unfinished_orphans:
                self.delete(job.id)
                self.unfinished_orphans.discard(job.id)

    def _drop_unused_snapshots(self) -> None:
        with self._snapshot_lock:
            versions = {
                *self._drafts.values(),
                *(j.version for j in self.table.select(_UNFINISHED)),
            }
            for path in set(self.folder.iterdir()) - set(map(self.snapshot, versions)):
                if _SNAPSHOT_FOLDER.fullmatch(path.name):
                    # Renamed first: half a snapshot must never pass for a whole one.
                    doomed = path.with_suffix(".partial")
                    if path != doomed:
                        shutil.rmtree(doomed, ignore_errors=True)
                        path.rename(doomed)
                    shutil.rmtree(doomed, ignore_errors=True)


class _JobTable:
    def __init__(self, path: Path) -> None:
        self._lock = threading.Lock()
        self._is_closed = False
        self._reserve = path.with_name("reserve")
        self._db = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
        self._db.row_factory = sqlite3.Row
        try:
            self._migrate(path)
            self._count()
        except BaseException:
            self._db.close()
            raise
        with suppress(OSError):
            self._keep_reserve()

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._db.close()

    def select(self, clauses: str, *values: object) -> list[Job]:
        with self._in_use(), shortage_explained():
            rows = self._db.execute(f"SELECT * FROM jobs WHERE {clauses}", values)
            return [Job(**row) for row in rows]

    def insert(self, job: Job) -> None:
        with full_disk_explained():
            self._keep_reserve()
        row = asdict(job)
        marks = ", ".join("?" * len(row))
        self._write(f"INSERT INTO jobs ({', '.join(row)}) VALUES ({marks})", *row.values())

    def update(self, id: str, **changes: Any) -> bool:
        """False, and no change, if the job has ended or is gone."""
        columns = ", ".join(f"{name} = ?" for name in changes)
        statement = f"UPDATE jobs SET {columns} WHERE id = ? AND {_UNFINISHED}"
        return self._write(statement, *changes.values(), id, recount="state" in changes)

    def delete(self, id: str) -> None:
        self._write("DELETE FROM jobs WHERE id = ?", id)

    @contextmanager
    def _in_use(self) -> Iterator[None]:
        with self._lock:
            if self._is_closed:  # A request that began before the store was opened again.
                raise StoreLostError
            yield

    def _write(self, statement: str, *values: object, recount: bool = True) -> bool:
        with self._in_use(), shortage_explained(), full_disk_explained():
            try:
                cursor = self._db.execute(statement, values)
            except sqlite3.OperationalError as error:
                if not is_disk_full(error):
                    raise
                self._reserve.unlink(missing_ok=True)
                cursor = self._db.execute(statement, values)
            if recount:
                self._count()
            return cursor.rowcount > 0

    def _keep_reserve(self) -> None:
        """Space to give up on a full disk, where even deleting a job takes a write."""
        if not self._reserve.exists() or self._reserve.stat().st_size < _RESERVE_BYTES:
            self._reserve.write_bytes(bytes(_RESERVE_BYTES))

    def _count(self) -> None:
        found = self._db.execute("SELECT state, count(*) FROM jobs GROUP BY state")
        self.counts: dict[State, int] = dict.fromkeys(STATES, 0) | dict(found.fetchall())

    def _migrate(self, path: Path) -> None:
        (version,) = self._db.execute("PRAGMA user_version").fetchone()
        if version > len(_MIGRATIONS):
            raise JobsUnavailableError(
                f"The job store {path} has schema version {version}, and this laplace-serve reads "
                f"up to {len(_MIGRATIONS)}. Upgrade laplace-serve, or give another --state-dir."
            )
        # Unlike a write-ahead log, this journal works on network disks. It keeps its space.
        self._db.executescript("PRAGMA journal_mode = PERSIST; PRAGMA synchronous = FULL")
        for number, step in enumerate(_MIGRATIONS[version:], version + 1):
            self._db.executescript(f"BEGIN; {step} PRAGMA user_version = {number}; COMMIT")


def take_snapshot(predictor: Predictor, target: Path, others: Sequence[Path] = ()) -> None:
    """From its own folder, or else from the first of the others that has the version whole."""
    for source in dict.fromkeys([predictor.folder, *others]):
        try:
            return _copy_bundle(predictor, source, target)
        except (FileNotFoundError, NotADirectoryError, BundleError) as error:
            raise_if_out_of_resources(error)
    raise BundleChangedError(
        f"The files of {predictor.name!r} {predictor.version} have changed or gone since it "
        "was loaded, so a job could not outlive a restart. If a new version is on its way, retry "
        "once it serves. Otherwise put a whole copy back in the model's folder."
    )


def _copy_bundle(predictor: Predictor, source: Path, target: Path) -> None:
    """All or nothing, and checked to be the version that the predictor holds in memory."""
    staging = target.with_suffix(".partial")
    try:
        staging.mkdir(parents=True)
        _link_or_copy(source / MANIFEST, staging / MANIFEST)
        if read_manifest(staging).version != predictor.version:
            raise BundleError("another version")
        for name, digest in predictor.manifest.files.items():
            _link_or_copy(source / name, staging / name)
            with (staging / name).open("rb") as file:
                if hashlib.file_digest(file, "sha256").hexdigest() != digest:
                    raise BundleError("another file")
        sync_folders(staging)
        staging.rename(target)
        sync_folders(target.parent)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _link_or_copy(source: Path, target: Path) -> None:
    status = source.stat()
    # `cp` over a writable file changes its content in place, and so that of every hard link.
    if not status.st_mode & 0o222:
        with suppress(OSError):
            target.hardlink_to(source.resolve())
            return
    check_room(target.parent, status.st_size)
    shutil.copyfile(source, target)
    with target.open("r+b") as file:
        os.fsync(file.fileno())


def is_disk_full(error: Exception) -> bool:
    if isinstance(error, OSError):
        return error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    # SQLite reports a spent quota as a failed write.
    full = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_WRITE)
    return getattr(error, "sqlite_errorcode", None) in full


@contextmanager
def full_disk_explained() -> Iterator[None]:
    try:
        yield
    except (OSError, sqlite3.Error) as error:
        if is_disk_full(error):
            raise DiskFullError from None
        raise


@contextmanager
def shortage_explained() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        shortage = find_resource_error(error)
        # SQLite gives no errno: short of open files, it is "unable to open database file".
        if shortage or (isinstance(error, sqlite3.OperationalError) and not is_disk_full(error)):
            cause = shortage.strerror if shortage else error
            raise StoreBusyError(
                f"The job store cannot be used just now ({cause}). Retry in a moment. "
                "If it lasts, check the server's limit on open files and its state folder."
            ) from None
        raise


def check_room(folder: Path, size: int) -> None:
    """New jobs leave a margin, for the results of those that were accepted before."""
    total, _, free = shutil.disk_usage(folder)
    if total and free - size < min(_FREE_MARGIN_BYTES, total // 10):  # Some mounts report no size.
        raise DiskFullError


def sync_file(file: IO[bytes]) -> None:
    file.flush()
    os.fsync(file.fileno())


def sync_folders(*folders: Path) -> None:
    """Make the names in them survive a power cut."""
    if sys.platform == "win32":
        return
    for folder in folders:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
