"""The SQLite table of jobs. Safe to share between threads."""

import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal, get_args

from .disk import full_disk_explained, is_disk_full, shortage_explained
from .errors import JobsUnavailableError, StoreLostError

State = Literal["queued", "running", "succeeded", "failed", "cancelled"]
STATES: tuple[State, ...] = get_args(State)
UNFINISHED = "state IN ('queued', 'running')"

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
_RESERVE_BYTES = 2**18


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


class JobTable:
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
        statement = f"UPDATE jobs SET {columns} WHERE id = ? AND {UNFINISHED}"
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
