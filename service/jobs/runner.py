"""The thread that takes jobs up one at a time, oldest first, each from where it last stopped."""

import asyncio
import concurrent.futures
import json
import logging
import shutil
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from itertools import islice
from typing import IO, Any, NamedTuple, Protocol

from ...models.base.errors import LaplaceServeError
from ...models.head.guard import Stream
from ...models.io.archives import Entry, Limits, is_image, read_entries, read_image
from ...models.io.writers import jsonl_lines
from ...models.predictor import Predictor, guard_results
from ...models.results import failure
from ..base.errors import (
    CrashError,
    DiskFullError,
    EngineDownError,
    FilesLostError,
    ShuttingDownError,
    StoreBusyError,
    internal_error,
)
from ..inference.items import Options, Outcome
from ..inference.scorer import Image
from ..registry.catalog import Models, Route
from .store import Job, Store, full_disk_explained, shortage_explained, sync_file

logger = logging.getLogger(__name__)
# The archive was checked when it arrived. Limits that were lowered since do not undo that.
_NO_LIMITS = Limits(sys.maxsize, sys.maxsize)
_CHUNKS_UNDER_WAY = 2  # so that the workers have one while the other is written
_CHUNK_BYTES = 32 * 2**20
_LONE_TRIES = 2  # One death may be chance: a reboot, or a live request's doing.
# With no result between them. More than one fatal image takes, so the model or archive is at fault.
_MAX_DEATHS = 6
_ROOM_TO_START = 2**20
_RETRY_SECONDS = 1


class JobScorer(Protocol):
    """`Scorer`, or what hands the images to those of other processes."""

    def chunk_size(self, predictor: Predictor) -> int: ...

    async def score(self, images: list[Image], route: Route, options: Options) -> list[Outcome]: ...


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
        except _Interrupted:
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
            store, results = self._store, self._store.results(id)
            if not (store.archive(id).exists() and results.exists()):
                raise FilesLostError
            run = _JobRun(
                job, self._predictor(job), store, self._scorer, self._loop, self._stopping
            )
            run.run(self._max_file_bytes)
            if not results.exists():  # Deleted while it was open.
                raise FilesLostError

    def _predictor(self, job: Job) -> Predictor:
        held = self._models.held(job.model, job.version)
        if held and not self._models.health.is_down(held):
            return held
        if not self._store.snapshot(job.version).exists():
            raise FilesLostError
        return self._models.load_copy(job.model, self._store.snapshot(job.version))


class _Interrupted(Exception):
    """The server is stopping, or the job was cancelled or deleted."""


class _Image(NamedTuple):
    position: int  # among all the archive's entries
    name: str
    content: bytes | LaplaceServeError


class _Chunk(NamedTuple):
    next_entry: int
    results: "concurrent.futures.Future[list[Any]]"


@dataclass
class _JobRun:
    job: Job
    predictor: Predictor
    store: Store
    scorer: JobScorer
    loop: asyncio.AbstractEventLoop
    stopping: threading.Event

    def run(self, max_file_bytes: int) -> None:
        size = self.scorer.chunk_size(self.predictor)
        with (
            closing(read_entries(self.store.archive(self.job.id), _NO_LIMITS)) as entries,
            self.store.results(self.job.id).open("r+b") as file,
        ):
            if file.seek(0, 2) < self.job.result_bytes:
                raise FilesLostError
            file.truncate(file.seek(self.job.result_bytes))
            images = self._images(entries, max_file_bytes)
            if self.job.deaths:  # Any of those that were under way may have been the cause.
                for image in islice(images, _CHUNKS_UNDER_WAY * size):
                    self._score_alone(image, file)
            self._score_in_chunks(images, size, file)

    def _images(self, entries: Iterator[Entry], max_bytes: int) -> Iterator[_Image]:
        first = self.job.next_entry
        for position, entry in enumerate(entries):
            if self.stopping.is_set():
                raise _Interrupted
            if position >= first and is_image(entry):
                yield _Image(position, entry.name, read_image(entry, max_bytes))

    def _score_in_chunks(self, images: Iterator[_Image], size: int, file: IO[bytes]) -> None:
        under_way: deque[_Chunk] = deque()
        try:
            while chunk := _take(images, size):
                under_way.append(self._submit(chunk))
                if len(under_way) == _CHUNKS_UNDER_WAY:
                    self._record(under_way.popleft(), file)
            while under_way:
                self._record(under_way.popleft(), file)
        finally:
            for unwanted in under_way:
                unwanted.results.cancel()

    def _score_alone(self, image: _Image, file: IO[bytes]) -> None:
        if self.job.lone_tries < _LONE_TRIES:
            self._save(lone_tries=self.job.lone_tries + 1)
            self._record(self._submit([image]), file)
        else:
            self._record(self._submit([image._replace(content=CrashError.of_image())]), file)

    def _submit(self, images: list[_Image]) -> _Chunk:
        scoring = self._score([Image(name, content) for _, name, content in images])
        results = asyncio.run_coroutine_threadsafe(scoring, self.loop)
        return _Chunk(images[-1].position + 1, results)

    async def _score(self, images: list[Image]) -> list[Any]:
        names = [image.input for image in images]
        options = Options(self.job.top_k, self.job.false_flag_rate, self.job.source)
        outcomes = await self.scorer.score(images, Route(self.predictor, "job"), options)
        if any(isinstance(outcome, ShuttingDownError) for outcome in outcomes):
            self.stopping.set()
            raise _Interrupted
        for outcome in outcomes:
            if isinstance(outcome, EngineDownError):  # It says nothing about the image.
                raise EngineDownError(self.predictor)
        return [
            failure(name, outcome) if isinstance(outcome, LaplaceServeError) else outcome
            for name, outcome in zip(names, outcomes, strict=True)
        ]

    def _record(self, chunk: _Chunk, file: IO[bytes]) -> None:
        while not concurrent.futures.wait([chunk.results], timeout=0.1).done:
            if self.stopping.is_set() or not self.store.is_running(self.job.id):
                chunk.results.cancel()
                raise _Interrupted
        results = chunk.results.result()
        failures = [result for result in results if "error" in result]
        fatal = [each["input"] for each in failures if each["error"]["code"] == CrashError.code]
        if self.job.fatal_images + len(fatal) > 1:
            raise CrashError(
                f"{fatal[-1][:200]!r} is the second image of this job to kill the server. "
                "Leave out images of its kind, or give the server more memory."
            )
        stream = Stream(**json.loads(self.job.stream))
        guard_results(results, self.predictor.change_test(self.job.source), stream)
        file.writelines(jsonl_lines(results))
        sync_file(file)
        job, scored = self.job, [result for result in results if "error" not in result]
        self._save(
            next_entry=chunk.next_entry,
            result_bytes=file.tell(),
            scored=job.scored + len(scored),
            errors=job.errors + len(results) - len(scored),
            flagged=job.flagged + sum(result["ood"] for result in scored),
            confidence_sum=job.confidence_sum + sum(result["confidence"] for result in scored),
            stream=json.dumps(asdict(stream)),
            deaths=0,
            lone_tries=0,
            fatal_images=job.fatal_images + len(fatal),
        )

    def _save(self, **changes: Any) -> None:
        if not self.store.table.update(self.job.id, **changes):
            raise _Interrupted
        self.job = replace(self.job, **changes)


def _take(images: Iterator[_Image], count: int) -> list[_Image]:
    chunk, size = [], 0
    for image in islice(images, count):
        chunk.append(image)
        size += len(image.name) + (len(image.content) if isinstance(image.content, bytes) else 0)
        if size >= _CHUNK_BYTES:
            break
    return chunk
