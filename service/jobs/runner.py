"""The thread that takes jobs up one at a time, oldest first, each from where it last stopped.

After a death of the process that scored, be it this one or a front end, the images that were under
way are scored one by one, to find the one that kills it.
"""

import asyncio
import json
import logging
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import closing
from dataclasses import asdict, replace
from itertools import islice
from typing import IO, Any, NamedTuple, Protocol

from ...models.base.errors import LaplaceServeError
from ...models.base.processes import PeerGoneError
from ...models.head.guard import Stream
from ...models.io.archives import Entry, Limits, is_image, read_entries, read_image
from ...models.io.writers import jsonl_lines
from ...models.predictor import Predictor, guard_results
from ...models.results import failure
from ..base.errors import (
    CrashError,
    EngineDownError,
    FilesLostError,
    ShuttingDownError,
    StoreBusyError,
    internal_error,
)
from ..inference.items import Options, Outcome
from ..inference.scorer import Image
from ..registry.catalog import Models, Route
from .store import Job, Store, check_room, faults_explained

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
    """`Scorer`, or what hands the images to other processes, and raises if one of those dies."""

    def chunk_size(self, predictor: Predictor) -> int: ...

    async def score(self, images: list[Image], route: Route, options: Options) -> list[Outcome]: ...


class _Interrupted(Exception):
    """The server is stopping, or the job was cancelled or deleted."""


class _Image(NamedTuple):
    position: int  # among all the archive's entries
    name: str
    content: bytes | LaplaceServeError


class _Chunk(NamedTuple):
    names: list[str]
    next_entry: int
    outcomes: Future[list[Outcome]]


class Runner:
    def __init__(
        self, store: Store, models: Models, scorer: JobScorer, max_file_bytes: int
    ) -> None:
        self._store, self._models, self._scorer = store, models, scorer
        self._max_file_bytes = max_file_bytes
        self._loop = asyncio.get_running_loop()
        self._stopping, self._news = threading.Event(), threading.Event()
        # An orderly stop puts a job back in the queue, so one found running has seen a death.
        self._cut_off = {job.id for job in store.queue() if job.state == "running"}
        self._thread = threading.Thread(target=self._work, name="jobs", daemon=True)
        self._thread.start()

    def wake(self) -> None:
        self._news.set()

    async def stop(self) -> None:
        self._stopping.set()
        self.wake()
        await asyncio.to_thread(self._thread.join)

    def _work(self) -> None:
        last_fault = ""
        while not self._stopping.is_set():
            try:
                if queue := self._store.queue():
                    self._run(queue[0])
                else:
                    self._news.wait()
                    self._news.clear()
                last_fault = ""
            except Exception as error:  # The server's own trouble, which no job should pay for.
                if last_fault != str(error):
                    logger.error("Jobs are waiting: %s", error)
                last_fault = str(error)
                self._stopping.wait(_RETRY_SECONDS)

    def _run(self, job: Job) -> None:
        store, has_died = self._store, job.id in self._cut_off
        check_room(store.folder, 0, margin=_ROOM_TO_START)
        held = self._working_predictor(job)
        try:
            job = self._save(
                job,
                state="running",
                started=job.started or time.time(),
                deaths=job.deaths + has_died,
                lone_tries=job.lone_tries if has_died else 0,  # Only deaths count against an image.
            )
        except _Interrupted:
            return
        self._cut_off.discard(job.id)
        try:
            with faults_explained():
                self._score(job, held)
        except PeerGoneError:
            self._cut_off.add(job.id)
        except _Interrupted:
            store.update(job.id, state="queued", lone_tries=0)
        except EngineDownError:
            store.update(job.id, state="queued", lone_tries=0)
            raise
        except StoreBusyError:
            raise  # The job goes on from its last stored result once this has passed.
        except Exception as error:
            if not store.is_running(job.id):  # It was ended, and its files went with it.
                return
            if isinstance(error, LaplaceServeError):
                logger.warning("Job %s failed: %s", job.id, error)
                store.finish(job.id, "failed", error)
            else:
                logger.exception("Job %s failed", job.id)
                store.finish(job.id, "failed", internal_error())
        else:
            logger.info("Job %s succeeded", job.id)
            store.finish(job.id, "succeeded")

    def _working_predictor(self, job: Job) -> Predictor | None:
        """None if the job must load its own copy. Raises EngineDownError if it must wait."""
        models, serving = self._models, list(self._models)
        held = models.held(job.model, job.version)
        if held and not models.health.is_down(held):
            return held
        if held and held in serving:
            raise EngineDownError(held)
        # Its own copy would fail to load on a device that is down, and that would end the job.
        if serving and not any(map(models.health.examine, serving)):
            raise EngineDownError(serving[0])
        return None

    def _score(self, job: Job, held: Predictor | None) -> None:
        if job.deaths >= _MAX_DEATHS:
            raise CrashError(
                f"The server died {job.deaths} times in a row while it ran this job. "
                "Give it more memory, and send the archive again."
            )
        archive, snapshot = self._store.archive(job.id), self._store.snapshot(job.version)
        if not (archive.exists() and (held or snapshot.exists())):
            raise FilesLostError
        predictor = held or self._models.load_copy(job.model, snapshot)
        with (
            closing(read_entries(archive, _NO_LIMITS)) as entries,
            self._store.open_results(job, "r+b") as file,
        ):
            file.truncate(file.seek(job.result_bytes))
            self._score_images(job, predictor, self._images(entries, job.next_entry), file)
        if not self._store.results(job.id).exists():  # Deleted while it was open.
            raise FilesLostError

    def _images(self, entries: Iterator[Entry], first: int) -> Iterator[_Image]:
        for position, entry in enumerate(entries):
            if self._stopping.is_set():
                raise _Interrupted
            if position >= first and is_image(entry):
                yield _Image(position, entry.name, read_image(entry, self._max_file_bytes))

    def _score_images(
        self, job: Job, predictor: Predictor, images: Iterator[_Image], file: IO[bytes]
    ) -> None:
        size, under_way = self._scorer.chunk_size(predictor), deque[_Chunk]()
        for suspect in islice(images, _CHUNKS_UNDER_WAY * size if job.deaths else 0):
            job = self._save(job, lone_tries=job.lone_tries + 1)
            is_fatal = job.lone_tries > _LONE_TRIES
            image = suspect._replace(content=CrashError.of_image()) if is_fatal else suspect
            job = self._record(job, predictor, self._submit(job, predictor, [image]), file)
        try:
            while chunk := _take(images, size):
                under_way.append(self._submit(job, predictor, chunk))
                if len(under_way) == _CHUNKS_UNDER_WAY:
                    job = self._record(job, predictor, under_way.popleft(), file)
            while under_way:
                job = self._record(job, predictor, under_way.popleft(), file)
        finally:
            for unwanted in under_way:
                unwanted.outcomes.cancel()

    def _submit(self, job: Job, predictor: Predictor, images: list[_Image]) -> _Chunk:
        scoring = self._scorer.score(
            [Image(name, content) for _, name, content in images],
            Route(predictor, "job"),
            Options(job.top_k, job.false_flag_rate, job.source),
        )
        outcomes = asyncio.run_coroutine_threadsafe(scoring, self._loop)
        return _Chunk([image.name for image in images], images[-1].position + 1, outcomes)

    def _record(self, job: Job, predictor: Predictor, chunk: _Chunk, file: IO[bytes]) -> Job:
        while not wait([chunk.outcomes], timeout=0.1).done:
            if self._stopping.is_set() or not self._store.is_running(job.id):
                chunk.outcomes.cancel()
                raise _Interrupted
        results, fatal_images = list[Any](), job.fatal_images
        for name, outcome in zip(chunk.names, chunk.outcomes.result(), strict=True):
            if isinstance(outcome, ShuttingDownError):
                self._stopping.set()
                raise _Interrupted
            if isinstance(outcome, EngineDownError):  # It says nothing about the image.
                raise EngineDownError(predictor)
            fatal_images += isinstance(outcome, CrashError)
            if fatal_images > 1:
                raise CrashError(
                    f"{name[:200]!r} is the second image of this job to kill the server. "
                    "Leave out images of its kind, or give the server more memory."
                )
            is_error = isinstance(outcome, LaplaceServeError)
            results.append(failure(name, outcome) if is_error else outcome)
        stream = Stream(**json.loads(job.stream))
        guard_results(results, predictor.change_test(job.source), stream)
        file.writelines(jsonl_lines(results))
        file.flush()
        os.fsync(file.fileno())
        scored = [result for result in results if "error" not in result]
        return self._save(
            job,
            next_entry=chunk.next_entry,
            result_bytes=file.tell(),
            scored=job.scored + len(scored),
            errors=job.errors + len(results) - len(scored),
            flagged=job.flagged + sum(result["ood"] for result in scored),
            confidence_sum=job.confidence_sum + sum(result["confidence"] for result in scored),
            stream=json.dumps(asdict(stream)),
            deaths=0,
            lone_tries=0,
            fatal_images=fatal_images,
        )

    def _save(self, job: Job, **changes: Any) -> Job:
        if not self._store.update(job.id, **changes):
            raise _Interrupted
        return replace(job, **changes)


def _take(images: Iterator[_Image], count: int) -> list[_Image]:
    chunk, size = [], 0
    for image in islice(images, count):
        chunk.append(image)
        size += len(image.name) + (len(image.content) if isinstance(image.content, bytes) else 0)
        if size >= _CHUNK_BYTES:
            break
    return chunk
