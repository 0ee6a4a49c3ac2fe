"""What clients see of a job."""

from datetime import UTC, datetime

from pydantic import BaseModel, Field

from ....models.results import Problem
from ...jobs.table import Job, State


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
