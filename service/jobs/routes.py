"""The routes under /v1/jobs. Those that are plain functions run on FastAPI's threads."""

from typing import Annotated

from fastapi import FastAPI, Query
from starlette.requests import Request
from starlette.responses import Response

from ...models.io.archive_entries import ArchiveError, ArchiveTooLargeError
from ..access import key_owner
from ..options import read_options, read_query
from . import replies
from .downloads import Download, Format, ParquetDownload, accepted_format, open_results
from .errors import FilesLostError, IncompleteJobError, InvalidArchiveError, OversizedArchiveError
from .replies import JobList, JobReply, job_reply
from .service import Jobs
from .table import Job

_FORMAT = "`jsonl`, unless this or the Accept header asks for `csv` or `parquet`."
_PARTIAL = "Give the results so far of a job that has not succeeded."


def add_job_routes(app: FastAPI, jobs: Jobs) -> None:
    def find(request: Request, id: str) -> Job:
        return jobs.store.find(id, key_owner(request.scope))

    def reply(job: Job) -> JobReply:
        return job_reply(job, jobs.core.settings.job_retention)

    @app.post("/v1/jobs", status_code=202, **replies.describe_creation())
    async def create(request: Request, response: Response) -> JobReply:
        query = read_query(request.scope["query_string"])
        predictor = await jobs.core.models.find(query.get("model"), query.get("version"))
        options, owner = read_options(query, predictor), key_owner(request.scope)
        try:
            job = await jobs.create(
                request, predictor, options, owner=owner, input=query.get("input")
            )
        except ArchiveTooLargeError as error:
            raise OversizedArchiveError(str(error)) from None
        except ArchiveError as error:
            raise InvalidArchiveError(str(error)) from None
        response.headers["Location"] = f"/v1/jobs/{job.id}"
        return reply(job)

    @app.get("/v1/jobs", **replies.LIST)
    def list_jobs(
        request: Request,
        limit: Annotated[int, Query(ge=1, le=1000)] = 100,
        offset: Annotated[int, Query(ge=0, le=2**31)] = 0,
    ) -> JobList:
        found = jobs.store.newest(key_owner(request.scope), limit, offset)
        return JobList(jobs=[reply(job) for job in found])

    @app.get("/v1/jobs/{id}", **replies.GET)
    def get(request: Request, id: str) -> JobReply:
        return reply(find(request, id))

    @app.post("/v1/jobs/{id}/cancel", **replies.CANCEL)
    def cancel(request: Request, id: str) -> JobReply:
        jobs.store.finish(find(request, id).id, "cancelled")
        return reply(find(request, id))

    @app.delete("/v1/jobs/{id}", status_code=204, response_class=Response, **replies.DELETE)
    def delete(request: Request, id: str) -> None:
        jobs.store.delete(find(request, id).id)

    @app.get("/v1/jobs/{id}/results", response_class=Response, **replies.describe_results())
    def results(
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
            file = open_results(job, store.results(job.id))
        except FilesLostError:
            find(request, id)  # 404, if it was deleted just now
            raise
        format = format or accepted_format(request.headers.get("accept", ""))
        if format == "parquet":
            return ParquetDownload(job, file, store.scratch())
        return Download(job, file, format)
