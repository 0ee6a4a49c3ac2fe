"""The routes under /v1/jobs. Those that are plain functions run on FastAPI's threads."""

import asyncio
import os
import shutil
import threading
import uuid
from collections.abc import AsyncGenerator, Iterable, Iterator
from contextlib import aclosing, nullcontext
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import IO, Annotated, Literal

import orjson
from fastapi import APIRouter, Depends, Query
from pydantic import BaseModel, Field
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from ...models.base.errors import MissingExtraError, quoted
from ...models.io.writers import Row, csv_lines, jsonl_lines, with_missing_fields, write_results
from ...models.results import Problem
from ..base.errors import (
    BodyTooLargeError,
    FilesLostError,
    FormatUnavailableError,
    IncompleteJobError,
    InvalidRequestError,
    OversizedArchiveError,
    SlowUploadError,
)
from ..base.settings import Settings
from ..http import responses
from ..http.access import key_owner
from ..http.responses import FILE, NDJSON, error_replies, json_response, public_prefix
from ..http.uploads import (
    FormReader,
    Part,
    each_parameter_once,
    read_query,
    stream_body,
    wait_for_disconnect,
)
from ..inference.items import read_options
from ..jobs.manager import Jobs
from ..jobs.store import Job, State, check_room, faults_explained
from ..registry.catalog import Models

Format = Literal["jsonl", "csv", "parquet"]
PARQUET = "application/vnd.apache.parquet"
_MEDIA_TYPES = {"jsonl": NDJSON, "csv": "text/csv", "parquet": PARQUET}
_BLOCK_BYTES = 2**18
_WRITE_BYTES = 2**20
_converting = threading.Lock()  # Each conversion holds thousands of rows in memory.
_HOW_TO_SEND = (
    'Send one archive, as the body or as the multipart field "file". Options go in the query.'
)
_FORMAT = "`jsonl`, unless this or the Accept header asks for `csv` or `parquet`."
_PARTIAL = "Give the results so far of a job that has not succeeded."
_UNAVAILABLE = {503: "Jobs are turned off, or the server has no usable state folder."}
_NO_JOB = error_replies(own={404: "There is no such job, or it belongs to another key."})


_CREATION_REPLIES = error_replies(
    *responses.UPLOAD_ERRORS,
    own={
        409: "The model's files have changed since it was loaded.",
        413: "The archive's size, unpacked size or number of entries is over its limit.",
        422: "The archive is damaged, encrypted or without images, or a parameter is wrong.",
        429: "There are too many unfinished jobs. Retry after the seconds in Retry-After.",
    },
)
_CREATION_REPLIES[202] = {
    "description": "The job is stored, and will outlive a restart.",
    "headers": {"Location": {"description": "The job's path.", "schema": {"type": "string"}}},
}
_RESULT_REPLIES = _NO_JOB | error_replies(
    own={
        406: "Parquet was asked for, and the server lacks the extra for it.",
        409: "The job has not succeeded, and `partial` is not set.",
        410: "The results were deleted from the server's disk.",
    }
)
_RESULT_REPLIES[200] = {
    "description": "A line an image, in the order of the archive.",
    "content": {
        NDJSON: {"schema": responses.RESULT_LINE},
        "text/csv": {"schema": {"type": "string"}},
        PARQUET: {"schema": FILE},
    },
}


class JobProgress(BaseModel):
    total: int = Field(description="Images in the archive.")
    done: int = Field(description="Images that have their result.")


class JobSummary(BaseModel):
    """Of the results so far."""

    scored: int
    errors: int = Field(description="Images with an error in place of a prediction.")
    skipped: int = Field(description="Files that are hidden or no images, and have no result.")
    ood: int = Field(description="Images flagged as out of distribution.")
    ood_rate: float | None = Field(description="ood / scored.")
    false_flag_rate: float = Field(description="The rate to expect of in-distribution images.")
    mean_confidence: float | None


class JobReply(BaseModel):
    id: str
    state: State
    input: str | None = Field(description="Your name for the archive, or its file name.")
    model: str
    version: str
    created: datetime
    started: datetime | None
    finished: datetime | None
    expires: datetime | None
    progress: JobProgress
    summary: JobSummary
    error: Problem | None = Field(description="Why the job failed.")


class JobList(BaseModel):
    jobs: list[JobReply] = Field(description="Newest first.")


def routes(settings: Settings, models: Models, jobs: Jobs) -> APIRouter:
    router = APIRouter(
        prefix="/v1/jobs",
        tags=["jobs"],
        dependencies=[Depends(each_parameter_once)],
        responses=error_replies(422, 500, 507, own=_UNAVAILABLE),
        generate_unique_id_function=lambda route: route.name,
    )
    reply = partial(_job_reply, retention=settings.job_retention)

    def find(request: Request, id: str) -> Job:
        return jobs.store.find(id, key_owner(request.scope))

    async def create_job(request: Request) -> Response:
        query = read_query(request.scope["query_string"])
        predictor = await models.find(query.get("model"), query.get("version"))
        job = await jobs.create(
            predictor,
            read_options(query, predictor),
            save=partial(_receive_archive, request, settings, query.get("input")),
            disconnect=partial(wait_for_disconnect, request),
            owner=key_owner(request.scope),
        )
        location = f"{public_prefix(request.scope)}/v1/jobs/{job.id}"
        return json_response(reply(job).model_dump(mode="json"), 202, {"Location": location})

    responses.add_upload_route(
        router,
        "",
        create_job,
        [responses.documents_input, responses.documents_model, responses.documents_options],
        responses.form_of("file", FILE) | {"application/octet-stream": FILE},
        summary="Score a zip or tar of images",
        status_code=202,
        response_model=JobReply,
        responses=_CREATION_REPLIES,
    )

    @router.get("", summary="List your jobs")
    def list_jobs(
        request: Request,
        limit: Annotated[int, Query(ge=1, le=1000)] = 100,
        offset: Annotated[int, Query(ge=0, le=2**31)] = 0,
    ) -> JobList:
        found = jobs.store.newest(key_owner(request.scope), limit, offset)
        return JobList(jobs=[reply(job) for job in found])

    @router.get("/{id}", summary="A job's state, progress and summary", responses=_NO_JOB)
    def get_job(request: Request, id: str) -> JobReply:
        return reply(find(request, id))

    @router.post("/{id}/cancel", summary="Stop a job, and keep its results", responses=_NO_JOB)
    def cancel_job(request: Request, id: str) -> JobReply:
        jobs.store.finish(find(request, id).id, "cancelled")
        return reply(find(request, id))

    @router.delete("/{id}", summary="Stop and remove a job", status_code=204, responses=_NO_JOB)
    def delete_job(request: Request, id: str) -> None:
        jobs.store.delete(find(request, id).id)

    @router.get("/{id}/results", response_class=Response, responses=_RESULT_REPLIES)
    def get_job_results(
        request: Request,
        id: str,
        format: Annotated[Format | None, Query(description=_FORMAT)] = None,
        partial: Annotated[bool, Query(description=_PARTIAL)] = False,
    ) -> Response:
        store, job = jobs.store, find(request, id)
        if job.state != "succeeded" and not partial:
            raise IncompleteJobError(
                f"The job's state is {job.state}, with {job.done} of {job.images} images done. "
                "Add ?partial=true for the results so far."
            )
        try:
            file = store.open_results(job, "rb")
        except FilesLostError:
            find(request, id)  # 404, if it was deleted just now
            raise
        accept = request.headers.get("accept", "").lower()
        format = format or (
            "csv" if "text/csv" in accept else "parquet" if PARQUET in accept else "jsonl"
        )
        size = job.result_bytes
        if format == "parquet":
            file = as_parquet(file, size, store.folder)
            size = os.fstat(file.fileno()).st_size
        return _Download(file, size, job.id, format)

    return router


def _job_reply(job: Job, retention: float) -> JobReply:
    error = Problem(code=job.error_code or "", message=job.error_message or "")
    return JobReply(
        id=job.id,
        state=job.state,
        input=job.input,
        model=job.model,
        version=job.version,
        created=_time(job.created),
        started=_time(job.started) if job.started else None,
        finished=_time(job.finished) if job.finished else None,
        expires=_time(job.finished + retention) if job.finished else None,
        progress=JobProgress(total=job.images, done=job.done),
        summary=JobSummary(
            scored=job.scored,
            errors=job.errors,
            skipped=job.skipped,
            ood=job.flagged,
            ood_rate=job.flagged / job.scored if job.scored else None,
            false_flag_rate=job.false_flag_rate,
            mean_confidence=job.confidence_sum / job.scored if job.scored else None,
        ),
        error=error if job.error_code else None,
    )


def _time(seconds: float) -> datetime:
    last_day = datetime(9999, 12, 31, tzinfo=UTC).timestamp()  # A retention may mean "for ever".
    return datetime.fromtimestamp(min(seconds, last_day), UTC)


async def _receive_archive(
    request: Request, settings: Settings, name: str | None, path: Path
) -> str | None:
    """Write it to `path`. Gives `name`, or else the file name that the client gave, if any."""
    size = int(request.headers.get("content-length", 0))
    if size > settings.max_archive_bytes:
        raise _too_large(settings)
    check_room(path.parent, size)
    content_type, parts = request.headers.get("content-type", ""), list[Part]()

    def accept(part: Part) -> None:
        if parts:
            raise InvalidRequestError(f"The form has more than one field. {_HOW_TO_SEND}")
        if part.name not in ("file", "files"):
            raise InvalidRequestError(f"The form has a field {quoted(part.name)}. {_HOW_TO_SEND}")
        parts.append(part)

    def write(block: bytes) -> None:
        if form:
            form.feed(block)
            pieces = parts[0].pieces if parts else []
            block = b"".join(pieces)
            pieces.clear()
        check_room(path.parent, len(block))
        file.write(block)

    is_form = content_type.lower().startswith("multipart/")
    form = FormReader(content_type, accept) if is_form else None
    with path.open("xb") as file, form or nullcontext():
        async with aclosing(_upload_blocks(request, settings)) as blocks:
            async for block in blocks:
                await run_in_threadpool(write, block)
        if not file.tell():
            raise InvalidRequestError(f"The request holds no archive. {_HOW_TO_SEND}")
    return name or (parts[0].filename if parts else None) or None


async def _upload_blocks(request: Request, settings: Settings) -> AsyncGenerator[bytes, None]:
    block = bytearray()
    stream = stream_body(request, settings.max_archive_bytes, settings.archive_timeout)
    try:
        async with aclosing(stream):
            while True:
                # A stalled client must not hold a job's place for the whole archive timeout.
                async with asyncio.timeout(settings.upload_timeout):
                    piece = await anext(stream, None)
                if piece is None:
                    break
                block += piece
                if len(block) >= _WRITE_BYTES:
                    yield bytes(block)
                    block.clear()
    except BodyTooLargeError:
        raise _too_large(settings) from None
    except TimeoutError:
        raise SlowUploadError(
            f"The upload stood still for {settings.upload_timeout:g} s. Send it again."
        ) from None
    yield bytes(block)


def _too_large(settings: Settings) -> OversizedArchiveError:
    return OversizedArchiveError(
        f"The archive is over the limit of {settings.max_archive_bytes} bytes. "
        "Split it, or raise --max-archive-bytes."
    )


class _Download(StreamingResponse):
    """Closes `file`. Since it is open already, deleting the job cannot cut the download short."""

    def __init__(self, file: IO[bytes], size: int, id: str, format: Format) -> None:
        self._file, lines = file, _lines(file, size)
        headers = {"Content-Disposition": f'attachment; filename="{id}.{format}"'}
        if format == "csv":
            lines = csv_lines(_rows(lines))
        elif format == "jsonl" and _lacks_fields(file):
            lines = jsonl_lines(_rows(lines))
        else:
            headers["Content-Length"] = str(size)
        super().__init__(_blocks(lines), headers=headers, media_type=_MEDIA_TYPES[format])

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._file:
            await super().__call__(scope, receive, send)


def as_parquet(results: IO[bytes], size: int, folder: Path) -> IO[bytes]:
    """A file with no name, in place of `results`. Whole, so that a failure can have its status."""
    # Named as a job, so that the next start tidies away what a kill has left.
    path = folder / uuid.uuid4().hex / "results.parquet"
    try:
        with results, _converting, faults_explained():
            check_room(folder, size)
            path.parent.mkdir()
            write_results(_rows(_lines(results, size)), path)
            return path.open("rb")
    except MissingExtraError:
        raise FormatUnavailableError(
            "This server cannot write Parquet. Ask for jsonl or csv, "
            "or install the server with the extra `parquet`."
        ) from None
    finally:
        shutil.rmtree(path.parent, ignore_errors=True)


def _rows(lines: Iterable[bytes]) -> Iterator[Row]:
    return map(with_missing_fields, map(orjson.loads, lines))


def _lacks_fields(file: IO[bytes]) -> bool:
    """Whether an older release began the job. If not, its lines are sent with no parsing."""
    first_scored = next((line for line in file if b'"ood":' in line), None)
    file.seek(0)
    return first_scored is not None and b'"review_reason":' not in first_scored


def _lines(file: IO[bytes], size: int) -> Iterator[bytes]:
    while size:
        line = file.readline(size)
        if not line:
            raise OSError(f"{file.name} is shorter than the job store says")
        size -= len(line)
        yield line


def _blocks(lines: Iterable[bytes]) -> Iterator[bytes]:
    """Each step costs a hand-over between threads, which is too much for one line."""
    block = bytearray()
    for line in lines:
        block += line
        if len(block) >= _BLOCK_BYTES:
            yield bytes(block)
            block.clear()
    yield bytes(block)
