"""The routes under /v1/jobs. Those that are plain functions run on FastAPI's threads."""

from functools import partial
from typing import Annotated

from fastapi import APIRouter, Query
from starlette.requests import Request
from starlette.responses import Response

from ....models.io.archive_entries import ArchiveError, ArchiveTooLargeError
from ...base.settings import Settings
from ...http import openapi
from ...http.access import key_owner
from ...http.bodies import interruption
from ...http.openapi import FILE, NDJSON, error_replies
from ...http.query import read_query
from ...http.responses import json_response, public_prefix
from ...inference.options import read_options
from ...jobs.errors import (
    FilesLostError,
    IncompleteJobError,
    InvalidArchiveError,
    OversizedArchiveError,
)
from ...jobs.manager import Jobs, Upload
from ...jobs.table import Job
from ...registry.catalog import Models
from .downloads import PARQUET, Download, Format, ParquetDownload, accepted_format, open_results
from .replies import JobList, JobReply, job_reply
from .upload import receive_archive

_FORMAT = "`jsonl`, unless this or the Accept header asks for `csv` or `parquet`."
_PARTIAL = "Give the results so far of a job that has not succeeded."
_UNAVAILABLE = {503: "Jobs are turned off, or the server has no usable state folder."}
_NO_JOB = error_replies(own={404: "There is no such job, or it belongs to another key."})
_CREATION_REPLIES = error_replies(
    *openapi.UPLOAD_ERRORS,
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
        NDJSON: {"schema": openapi.RESULT_LINE},
        "text/csv": {"schema": {"type": "string"}},
        PARQUET: {"schema": FILE},
    },
}


def routes(settings: Settings, models: Models, jobs: Jobs) -> APIRouter:
    router = APIRouter(
        prefix="/v1/jobs",
        tags=["jobs"],
        responses=error_replies(422, 500, 507, own=_UNAVAILABLE),
        generate_unique_id_function=lambda route: route.name,
    )
    reply = partial(job_reply, retention=settings.job_retention)

    def find(request: Request, id: str) -> Job:
        return jobs.store.find(id, key_owner(request.scope))

    async def create_job(request: Request) -> Response:
        query = read_query(request.scope["query_string"])
        predictor = await models.find(query.get("model"), query.get("version"))
        options, owner = read_options(query, predictor), key_owner(request.scope)
        upload = Upload(partial(receive_archive, request, settings), partial(interruption, request))
        try:
            job = await jobs.create(
                upload, predictor, options, owner=owner, input=query.get("input")
            )
        except ArchiveTooLargeError as error:
            raise OversizedArchiveError(str(error)) from None
        except ArchiveError as error:
            raise InvalidArchiveError(str(error)) from None
        location = f"{public_prefix(request.scope)}/v1/jobs/{job.id}"
        return json_response(reply(job).model_dump(mode="json"), 202, {"Location": location})

    openapi.add_upload_route(
        router,
        "",
        create_job,
        [openapi.documents_input, openapi.documents_model, openapi.documents_options],
        openapi.form_of("file", FILE) | {"application/octet-stream": FILE},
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
            file = open_results(job, store.results(job.id))
        except FilesLostError:
            find(request, id)  # 404, if it was deleted just now
            raise
        format = format or accepted_format(request.headers.get("accept", ""))
        if format == "parquet":
            return ParquetDownload(job, file, store.scratch())
        return Download(job, file, format)

    return router
