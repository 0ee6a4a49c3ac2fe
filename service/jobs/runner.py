"""The thread that takes jobs up one at a time, oldest first."""

import asyncio
import logging
import shutil
import threading
import time

from ...models.base.errors import LaplaceServeError
from ...models.predictor import Predictor
from ..base.errors import EngineDownError, internal_error
from ..registry.catalog import Models
from .disk import full_disk_explained, shortage_explained
from .errors import CrashError, DiskFullError, FilesLostError, StoreBusyError
from .scoring import Interrupted, JobRun, JobScorer
from .store import Store
from .table import Job

logger = logging.getLogger(__name__)

# With no result between them. More than one fatal image takes, so the model or archive is at fault.
_MAX_DEATHS = 6
_ROOM_TO_START = 2**20
_RETRY_SECONDS = 1


class Runner:
    def __init__(
        self, store: Store, models: Models, scorer: JobScorer, max_file_bytes: int
    ) -> None:
        self._store, self._models, self._scorer = store, models, scorer
        self._max_file_bytes = max_file_bytes
        self._loop = asyncio.get_running_loop()
        self._stopping, self._news = threading.Event(), threading.Event()
        self._last_fault = ""
        # An orderly stop puts a job back in the queue, so one found running has seen a death.
        self._cut_off = {job.id for job in store.table.select("state = 'running'")}
        self._thread = threading.Thread(target=self._work, name="jobs", daemon=True)
        self._thread.start()

    def wake(self) -> None:
        self._news.set()

    async def stop(self) -> None:
        self._stopping.set()
        self.wake()
        await asyncio.to_thread(self._thread.join)

    def _work(self) -> None:
        while not self._stopping.is_set():
            try:
                if job := self._store.next_to_run():
                    self._run(job)
                else:
                    self._news.wait()
                    self._news.clear()
                self._last_fault = ""
            except Exception as error:  # The server's own trouble, which no job should pay for.
                if self._last_fault != str(error):
                    logger.error("Jobs are waiting: %s", error)
                self._last_fault = str(error)
                self._stopping.wait(_RETRY_SECONDS)

    def _run(self, job: Job) -> None:
        store = self._store
        total, _, free = shutil.disk_usage(store.folder)
        if total and free < _ROOM_TO_START:
            raise DiskFullError
        self._check_engine(job)
        has_died = job.id in self._cut_off
        store.table.update(
            job.id,
            state="running",
            started=job.started or time.time(),
            deaths=job.deaths + has_died,
            lone_tries=job.lone_tries if has_died else 0,  # Only a death counts against an image.
        )
        self._cut_off.discard(job.id)
        try:
            with shortage_explained(), full_disk_explained():
                self._score(job.id)
        except Interrupted:
            store.table.update(job.id, state="queued", lone_tries=0)
        except EngineDownError:
            store.table.update(job.id, state="queued", lone_tries=0)
            raise
        except StoreBusyError:
            raise  # The job goes on from its last stored result once this has passed.
        except LaplaceServeError as error:
            logger.warning("Job %s failed: %s", job.id, error)
            store.finish(job.id, "failed", error)
        except Exception:
            if store.is_running(job.id):  # Otherwise it was ended, and its files went with it.
                logger.exception("Job %s failed", job.id)
                store.finish(job.id, "failed", internal_error())
        else:
            logger.info("Job %s succeeded", job.id)
            store.finish(job.id, "succeeded")

    def _check_engine(self, job: Job) -> None:
        models, serving = self._models, list(self._models)
        held = models.held(job.model, job.version)
        if held and not models.health.is_down(held):
            return
        if held and held in serving:
            raise EngineDownError(held)
        # Its own copy would fail to load on a device that is down, and that would end the job.
        if serving and not any(map(models.health.examine, serving)):
            raise EngineDownError(serving[0])

    def _score(self, id: str) -> None:
        for job in self._store.table.select("id = ? AND state = 'running'", id):
            if job.deaths >= _MAX_DEATHS:
                raise CrashError(
                    f"The server died {job.deaths} times in a row while it ran this job. "
                    "Give it more memory, and send the archive again."
                )
            self._check_files(id)
            predictor = self._predictor(job)
            JobRun(job, predictor, self._store, self._scorer, self._loop, self._stopping).run(
                self._max_file_bytes
            )
            if not self._store.results(id).exists():  # Deleted while it was open.
                raise FilesLostError

    def _check_files(self, id: str) -> None:
        if not (self._store.archive(id).exists() and self._store.results(id).exists()):
            raise FilesLostError

    def _predictor(self, job: Job) -> Predictor:
        held = self._models.held(job.model, job.version)
        if held and not self._models.health.is_down(held):
            return held
        if not self._store.snapshot(job.version).exists():
            raise FilesLostError
        return self._models.load_copy(job.model, self._store.snapshot(job.version))
