"""Why a request about jobs is refused, or a job fails."""

from typing import ClassVar

from ...models.io.archive_entries import ArchiveError, ArchiveTooLargeError
from ..errors import ServiceError


class UnknownJobError(ServiceError):
    code = "job_not_found"
    status = 404


class IncompleteJobError(ServiceError):
    code = "job_incomplete"
    status = 409


class BundleChangedError(ServiceError):
    code = "bundle_changed"
    status = 409


class OversizedArchiveError(ServiceError):
    code = ArchiveTooLargeError.code
    status = 413


class InvalidArchiveError(ServiceError):
    code = ArchiveError.code
    status = 422


class TooManyJobsError(ServiceError):
    code = "too_many_jobs"
    status = 429
    headers: ClassVar = {"Retry-After": "30"}


class CrashError(ServiceError):
    code = "crashed"


class JobsUnavailableError(ServiceError):
    code = "jobs_unavailable"
    status = 503
    headers: ClassVar = {"Retry-After": "2"}


class StoreBusyError(JobsUnavailableError):
    """Says nothing about any one job."""


class DiskFullError(ServiceError):
    code = "disk_full"
    status = 507

    def __init__(self) -> None:
        super().__init__(
            "The disk that holds the server's jobs is full. "
            "Delete old jobs or free some space there, and send the archive again."
        )
