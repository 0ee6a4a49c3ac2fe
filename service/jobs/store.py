"""Jobs on disk. Safe to share between threads.

    jobs.sqlite            a row a job, which alone says what exists and how far it has come
    <id>/archive           the upload, until the job ends
    <id>/results.jsonl     valid up to the row's result_bytes
    <version>.bundle/      the model of unfinished jobs

Files are written before the row that counts them and removed after it, so that a crash leaves
only surplus, which the next start sweeps away.
"""

import re
import shutil
import threading
import time
import uuid
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from ...models.base.errors import LaplaceServeError, quoted
from ...models.predictor import Predictor
from .disk import full_disk_explained, sync_folders
from .errors import UnknownJobError
from .snapshots import has_all_files, take_snapshot
from .table import UNFINISHED, Job, JobTable, State

_JOB_FOLDER = re.compile(r"[0-9a-f]{32}")
_SNAPSHOT_FOLDER = re.compile(r"[0-9a-f]{8}\.(bundle|partial)")


class Store:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(mode=0o700, exist_ok=True)
        self.folder = folder
        self.table_file = folder / "jobs.sqlite"
        self.table = JobTable(self.table_file)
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
            f"{UNFINISHED} ORDER BY created LIMIT ?", len(self.unfinished_orphans) + 1
        )
        return next((job for job in oldest if job.id not in self.unfinished_orphans), None)

    def begin_draft(self, predictor: Predictor, copies: Sequence[Path]) -> str:
        """The id of a job to come, with its folder and its model. Follow with `end_draft`."""
        id = uuid.uuid4().hex
        with self._snapshot_lock, full_disk_explained():
            snapshot = self.snapshot(predictor.version)
            if not has_all_files(predictor, snapshot):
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
            versions = {*self._drafts.values(), *(j.version for j in self.table.select(UNFINISHED))}
            for path in set(self.folder.iterdir()) - set(map(self.snapshot, versions)):
                if _SNAPSHOT_FOLDER.fullmatch(path.name):
                    # Renamed first: half a snapshot must never pass for a whole one.
                    doomed = path.with_suffix(".partial")
                    if path != doomed:
                        shutil.rmtree(doomed, ignore_errors=True)
                        path.rename(doomed)
                    shutil.rmtree(doomed, ignore_errors=True)
