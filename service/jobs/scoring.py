"""One job's images, from where it last stopped to its end. Runs on the runner's thread."""

import asyncio
import concurrent.futures
import json
import sys
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from itertools import islice
from typing import IO, Any, NamedTuple, Protocol

from ...models.base.errors import LaplaceServeError
from ...models.head.guard import Stream
from ...models.io.archive_entries import Entry, Limits
from ...models.io.archives import is_image, read_entries, read_image
from ...models.io.writers import jsonl_lines
from ...models.predictor import Predictor, guard_results
from ...models.results import failure
from ..base.errors import EngineDownError, ShuttingDownError
from ..inference.items import Outcome
from ..inference.options import Options
from ..inference.scorer import Image
from ..registry.routing import Route
from .disk import sync_file
from .errors import CrashError, FilesLostError
from .store import Store
from .table import Job

# The archive was checked when it arrived. Limits that were lowered since do not undo that.
_NO_LIMITS = Limits(sys.maxsize, sys.maxsize)
_CHUNKS_UNDER_WAY = 2  # so that the workers have one while the other is written
_CHUNK_BYTES = 32 * 2**20
_LONE_TRIES = 2  # One death may be chance: a reboot, or a live request's doing.


class JobScorer(Protocol):
    """`Scorer`, or what hands the images to those of other processes."""

    def chunk_size(self, predictor: Predictor) -> int: ...

    async def score(self, images: list[Image], route: Route, options: Options) -> list[Outcome]: ...


class Interrupted(Exception):
    """The server is stopping, or the job was cancelled or deleted."""


class _Image(NamedTuple):
    position: int  # among all the archive's entries
    name: str
    content: bytes | LaplaceServeError


class _Chunk(NamedTuple):
    next_entry: int
    results: "concurrent.futures.Future[list[Any]]"


@dataclass
class JobRun:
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
                raise Interrupted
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
            raise Interrupted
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
                raise Interrupted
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
            raise Interrupted
        self.job = replace(self.job, **changes)


def _take(images: Iterator[_Image], count: int) -> list[_Image]:
    chunk, size = [], 0
    for image in islice(images, count):
        chunk.append(image)
        size += len(image.name) + (len(image.content) if isinstance(image.content, bytes) else 0)
        if size >= _CHUNK_BYTES:
            break
    return chunk
