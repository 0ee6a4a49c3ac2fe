"""Jobs on disk, in the state folder's `jobs`. Safe to share between threads.

    jobs.sqlite            a row a job, which alone says what exists and how far it has come
    <id>/archive           the upload, until the job ends
    <id>/results.jsonl     valid up to the row's result_bytes
    <version>.bundle/      the model of unfinished jobs

Files are written before the row that counts them and removed after it, so that a crash leaves
only surplus, which the next start tidies away.
"""

import errno
import hashlib
import logging
import os
import re
import shutil
import sqlite3
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO, Any, Literal, get_args

from filelock import FileLock

from ...models.base.errors import BundleError, LaplaceServeError, find_resource_error, quoted
from ...models.bundle.bundle import MANIFEST, read_manifest
from ...models.predictor import Predictor
from ..base.errors import (
    BundleChangedError,
    DiskFullError,
    FilesLostError,
    JobsUnavailableError,
    StoreBusyError,
    StoreLostError,
    TooManyJobsError,
    UnknownJobError,
)

logger = logging.getLogger(__name__)

State = Literal["queued", "running", "succeeded", "failed", "cancelled"]
STATES: tuple[State, ...] = get_args(State)
_UNFINISHED = "state IN ('queued', 'running')"
_RESERVE_BYTES = 2**18
_FREE_MARGIN_BYTES = 64 * 2**20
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
    def __init__(self, state_folder: Path, owners: Iterable[str | None]) -> None:
        """Raises filelock's Timeout if another server has it. Only the jobs of `owners` run."""
        self.folder = state_folder / "jobs"
        self._table_lock, self._snapshot_lock = threading.Lock(), threading.Lock()
        self._drafts: dict[str, str] = {}  # the version of each job that is still arriving
        lock, table = state_folder / "lock", self.folder / "jobs.sqlite"
        for folder in (state_folder, self.folder):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with ExitStack() as opened:
            opened.enter_context(FileLock(lock, timeout=0, thread_local=False))
            self._db = sqlite3.connect(table, isolation_level=None, check_same_thread=False)
            opened.enter_context(closing(self._db)).row_factory = sqlite3.Row
            self._migrate()
            self._count()
            with suppress(OSError):
                self._keep_reserve()
            self._held_files = {path: path.stat() for path in (lock, table)}
            self._tidy(*filter(_JOB_FOLDER.fullmatch, (p.name for p in self.folder.iterdir())))
            self._set_orphans_aside(owners)
            self._opened = opened.pop_all()

    def close(self) -> None:
        with self._table_lock:
            self._opened.close()

    def is_in_place(self) -> bool:
        """False once the lock or the table has been deleted or emptied. Neither ever shrinks."""
        try:
            pairs = [(path.stat(), old) for path, old in self._held_files.items()]
        except OSError:
            return False
        return all(os.path.samestat(now, old) and now.st_size >= old.st_size for now, old in pairs)

    def archive(self, id: str) -> Path:
        return self.folder / id / "archive"

    def results(self, id: str) -> Path:
        return self.folder / id / "results.jsonl"

    def snapshot(self, version: str) -> Path:
        return self.folder / f"{version}.bundle"

    def open_results(self, job: Job, mode: Literal["rb", "r+b"]) -> IO[bytes]:
        with suppress(FileNotFoundError):
            if self.results(job.id).stat().st_size >= job.result_bytes:
                return self.results(job.id).open(mode)
        raise FilesLostError

    def find(self, id: str, owner: str | None) -> Job:
        for job in self._select("id = ? AND owner IS ?", id, owner):
            return job
        raise UnknownJobError(
            f"There is no job {quoted(id)}. It may have expired, been deleted, or been made with "
            "another key. GET /v1/jobs lists yours."
        )

    def is_running(self, id: str) -> bool:
        return bool(self._select("id = ? AND state = 'running'", id))

    def newest(self, owner: str | None, limit: int, offset: int) -> list[Job]:
        clauses = "owner IS ? ORDER BY created DESC LIMIT ? OFFSET ?"
        return self._select(clauses, owner, limit, offset)

    def queue(self) -> list[Job]:
        """The jobs that run or are to run, the oldest first."""
        unfinished = self._select(f"{_UNFINISHED} ORDER BY created")
        return [job for job in unfinished if job.owner not in self._absent_owners]

    def begin_draft(
        self, id: str, predictor: Predictor, copies: Sequence[Path], limit: int
    ) -> None:
        """Give a job to come its place, its folder and its model. Follow with `end_draft`."""
        with self._snapshot_lock:
            if len({*self._drafts, *(job.id for job in self.queue())}) >= limit:
                raise TooManyJobsError(
                    f"The server has its limit of {limit} unfinished jobs. "
                    "Retry when one has ended, or raise --max-jobs."
                )
            self._drafts[id], snapshot = predictor.version, self.snapshot(predictor.version)
            if not all((snapshot / n).exists() for n in (MANIFEST, *predictor.manifest.files)):
                take_snapshot(predictor, snapshot, copies)
        (self.folder / id).mkdir()

    def accept(self, job: Job) -> None:
        self.results(job.id).touch()
        _sync(self.archive(job.id), self.folder / job.id, self.folder)
        self._keep_reserve()
        row = asdict(job)
        marks = ", ".join("?" * len(row))
        self._write(f"INSERT INTO jobs ({', '.join(row)}) VALUES ({marks})", *row.values())

    def end_draft(self, id: str) -> None:
        with self._snapshot_lock:
            was_begun = self._drafts.pop(id, None)
        if was_begun:
            self._tidy(id)

    def update(self, id: str, **changes: Any) -> bool:
        """False, and no change, if the job has ended or is gone."""
        columns = ", ".join(f"{name} = ?" for name in changes)
        statement = f"UPDATE jobs SET {columns} WHERE id = ? AND {_UNFINISHED}"
        return self._write(statement, *changes.values(), id, recount="state" in changes)

    def finish(self, id: str, state: State, error: LaplaceServeError | None = None) -> None:
        """The first end stands."""
        problem = {"error_code": error.code, "error_message": str(error)} if error else {}
        if self.update(id, state=state, finished=time.time(), **problem):
            self._tidy(id)

    def delete(self, id: str) -> None:
        self._write("DELETE FROM jobs WHERE id = ?", id)
        self._tidy(id)

    def expire(self, retention: float) -> None:
        for job in self._select("coalesce(finished, created) < ?", time.time() - retention):
            if job.finished or job.owner in self._absent_owners:
                self.delete(job.id)

    def _tidy(self, *ids: str) -> None:
        """Remove what these jobs no longer need, and the snapshots that no job does."""
        for id in ids:
            if not (rows := self._select("id = ?", id)):
                shutil.rmtree(self.folder / id, ignore_errors=True)
            elif rows[0].finished:
                self.archive(id).unlink(missing_ok=True)
        with self._snapshot_lock:
            versions = {*self._drafts.values(), *(job.version for job in self._select(_UNFINISHED))}
            for path in set(self.folder.iterdir()) - set(map(self.snapshot, versions)):
                if _SNAPSHOT_FOLDER.fullmatch(path.name):
                    shutil.rmtree(path, ignore_errors=True)

    def _set_orphans_aside(self, owners: Iterable[str | None]) -> None:
        jobs, owners = self._select("1"), iter(owners)
        self._absent_owners = {job.owner for job in jobs}
        with suppress(StopIteration):
            while self._absent_owners:  # No further, since each owner takes a slow hash.
                self._absent_owners.discard(next(owners))
        if orphans := [job for job in jobs if job.owner in self._absent_owners]:
            unfinished = [job for job in orphans if not job.finished]
            for job in unfinished:
                self.update(job.id, state="queued", lone_tries=0)
            logger.warning(
                "Jobs that no key of this server can reach: %d, of which %d are unfinished and "
                "will not run. To get them before they expire, restart with the API keys, or "
                "the lack of keys, that they were made with.",
                len(orphans),
                len(unfinished),
            )

    def _select(self, clauses: str, *values: object) -> list[Job]:
        with self._table_lock, faults_explained():
            rows = self._db.execute(f"SELECT * FROM jobs WHERE {clauses}", values)
            return [Job(**row) for row in rows]

    def _write(self, statement: str, *values: object, recount: bool = True) -> bool:
        with self._table_lock, faults_explained():
            try:
                cursor = self._db.execute(statement, values)
            except sqlite3.OperationalError as error:
                if not _is_disk_full(error):
                    raise
                (self.folder / "reserve").unlink(missing_ok=True)
                cursor = self._db.execute(statement, values)
            if recount:
                self._count()
            return cursor.rowcount > 0

    def _keep_reserve(self) -> None:
        """Space to give up on a full disk, where even deleting a job takes a write."""
        reserve = self.folder / "reserve"
        if not reserve.exists() or reserve.stat().st_size < _RESERVE_BYTES:
            reserve.write_bytes(bytes(_RESERVE_BYTES))

    def _count(self) -> None:
        found = self._db.execute("SELECT state, count(*) FROM jobs GROUP BY state")
        self.counts: dict[State, int] = dict.fromkeys(STATES, 0) | dict(found.fetchall())

    def _migrate(self) -> None:
        (version,) = self._db.execute("PRAGMA user_version").fetchone()
        if version > len(_MIGRATIONS):
            raise JobsUnavailableError(
                f"The job store in {self.folder} has schema version {version}, and this "
                f"laplace-serve reads up to {len(_MIGRATIONS)}. Upgrade laplace-serve, or give "
                "another --state-dir."
            )
        # Unlike a write-ahead log, this journal works on network disks. It keeps its space.
        self._db.executescript("PRAGMA journal_mode = PERSIST; PRAGMA synchronous = FULL")
        for number, step in enumerate(_MIGRATIONS[version:], version + 1):
            self._db.executescript(f"BEGIN; {step} PRAGMA user_version = {number}; COMMIT")


def take_snapshot(predictor: Predictor, target: Path, others: Sequence[Path] = ()) -> None:
    """From its own folder, or else from the first of the others that has the version whole."""
    for source in dict.fromkeys([predictor.folder, *others]):
        shutil.rmtree(target, ignore_errors=True)
        target.mkdir()
        try:
            return _copy_bundle(predictor, source, target)
        except Exception as error:
            shutil.rmtree(target, ignore_errors=True)  # A part must never pass for the whole.
            is_changed = isinstance(error, FileNotFoundError | NotADirectoryError | BundleError)
            if find_resource_error(error) or not is_changed:
                raise
    raise BundleChangedError(
        f"The files of {predictor.name!r} {predictor.version} have changed or gone since it "
        "was loaded, so a job could not outlive a restart. If a new version is on its way, retry "
        "once it serves. Otherwise put a whole copy back in the model's folder."
    )


def _copy_bundle(predictor: Predictor, source: Path, target: Path) -> None:
    """Checked to be the version that the predictor holds in memory."""
    _link_or_copy(source / MANIFEST, target / MANIFEST)
    if read_manifest(target).version != predictor.version:
        raise BundleError("another version")
    for name, digest in predictor.manifest.files.items():
        _link_or_copy(source / name, target / name)
        with (target / name).open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != digest:
                raise BundleError("another file")
    _sync(target)


def _link_or_copy(source: Path, target: Path) -> None:
    status = source.stat()
    # `cp` over a writable file changes its content in place, and so that of every hard link.
    if not status.st_mode & 0o222:
        with suppress(OSError):
            target.hardlink_to(source.resolve())
            return
    check_room(target.parent, status.st_size)
    _sync(shutil.copyfile(source, target))


def _sync(*paths: Path) -> None:
    """Make a file's content, or the names in a folder, survive a power cut."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def check_room(folder: Path, size: int, margin: int = _FREE_MARGIN_BYTES) -> None:
    """New jobs leave a margin, for the results of those that were accepted before."""
    total, _, free = shutil.disk_usage(folder)
    if total and free - size < min(margin, total // 10):  # Some mounts report no size.
        raise DiskFullError


def _is_disk_full(error: Exception) -> bool:
    if isinstance(error, OSError):
        return error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    # SQLite reports a spent quota as a failed write.
    full = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_WRITE)
    return getattr(error, "sqlite_errorcode", None) in full


@contextmanager
def faults_explained() -> Iterator[None]:
    """Turns a full disk, a lack of open files or memory, or a closed store into its own error."""
    try:
        yield
    except sqlite3.ProgrammingError:  # A request that began before the store was opened again.
        raise StoreLostError from None
    except Exception as error:
        if _is_disk_full(error):
            raise DiskFullError from None
        shortage = find_resource_error(error)
        # SQLite gives no errno: short of open files, it is "unable to open database file".
        if shortage or isinstance(error, sqlite3.OperationalError):
            cause = shortage.strerror if shortage else error
            raise StoreBusyError(
                f"The job store cannot be used just now ({cause}). Retry in a moment. "
                "If it lasts, check the server's limit on open files and its state folder."
            ) from None
        raise
