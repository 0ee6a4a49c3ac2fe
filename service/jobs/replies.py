"""What clients see of a job, and the OpenAPI description of the routes."""

from datetime import UTC, datetime
from typing import Any

from pydantic import BaseModel, Field

from ...models.results import Problem
from ..openapi import NDJSON, ErrorReply, describe_prediction
from .downloads import PARQUET
from .table import Job, State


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


def job_reply(job: Job, retention: float) -> JobReply:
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


_ALWAYS = {
    422: "A parameter is wrong.",
    500: "The server failed.",
    503: "Jobs are turned off, or the server has no usable state folder.",
}
_NO_JOB = {404: "There is no such job, or it belongs to another key."}
_DISK_FULL = {507: "The server's disk is full."}


def _describe(name: str, summary: str, errors: dict[int, str]) -> dict[str, Any]:
    """Arguments for `add_api_route`."""
    responses = {
        status: {"model": ErrorReply, "description": text}
        for status, text in sorted((_ALWAYS | errors).items())
    }
    return {"operation_id": name, "summary": summary, "tags": ["jobs"], "responses": responses}


LIST = _describe("list_jobs", "List your jobs", {})
GET = _describe("get_job", "A job's state, progress and summary", _NO_JOB)
CANCEL = _describe("cancel_job", "Stop a job, and keep its results so far", _NO_JOB | _DISK_FULL)
DELETE = _describe("delete_job", "Stop a job, and remove it with its results", _NO_JOB | _DISK_FULL)


def describe_results() -> dict[str, Any]:
    errors = _NO_JOB | _DISK_FULL
    errors[406] = "Parquet was asked for, and the server lacks the extra for it."
    errors[409] = "The job has not succeeded, and `partial` is not set."
    errors[410] = "The results were deleted from the server's disk."
    description = _describe("get_job_results", "Download a job's results", errors)
    line = [{"$ref": f"#/components/schemas/{name}"} for name in ("Prediction", "Failure")]
    description["responses"][200] = {
        "description": "A line an image, in the order of the archive.",
        "content": {
            NDJSON: {"schema": {"anyOf": line}},
            "text/csv": {"schema": {"type": "string"}},
            PARQUET: {"schema": {"type": "string", "format": "binary"}},
        },
    }
    return description


def describe_creation() -> dict[str, Any]:
    errors = {
        400: "The multipart form or the Content-Encoding is broken.",
        404: "There is no such model or version.",
        408: "The upload was too slow.",
        409: "The model's files have changed since it was loaded.",
        413: "The archive's size, unpacked size or number of entries is over its limit.",
        415: "The Content-Encoding is not gzip or deflate.",
        422: "The archive is damaged, encrypted or without images, or a parameter is wrong.",
        429: "There are too many unfinished jobs. Retry after the seconds in Retry-After.",
    }
    description = _describe("create_job", "Score a zip or tar of images", errors | _DISK_FULL)
    description["responses"][202] = {
        "description": "The job is stored, and will outlive a restart.",
        "headers": {"Location": {"description": "The job's path.", "schema": {"type": "string"}}},
    }
    own = {"input": "Your name for the archive."}
    parameters = [
        {"name": name, "in": "query", "description": text, "schema": {"type": "string"}}
        for name, text in own.items()
    ]
    parameters += describe_prediction(batch=True, named=False)["openapi_extra"]["parameters"]
    file = {"type": "string", "format": "binary"}
    form = {"type": "object", "properties": {"file": file}, "required": ["file"]}
    content = {
        "multipart/form-data": {"schema": form | {"additionalProperties": False}},
        "application/octet-stream": {"schema": file},
    }
    body = {"required": True, "content": content}
    return description | {"openapi_extra": {"parameters": parameters, "requestBody": body}}
