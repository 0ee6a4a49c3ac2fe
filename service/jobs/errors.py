"""Why a request about jobs is refused, or a job fails."""

from typing import ClassVar

from ...models.io.archive_entries import ArchiveError, ArchiveTooLargeError
from ..base.errors import ServiceError


class UnknownJobError(ServiceError):
    code = "job_not_found"
    status = 404


class IncompleteJobError(ServiceError):
    code = "job_incomplete"
    status = 409


class FilesLostError(ServiceError):
    code = "job_files_lost"
    status = 410

    def __init__(self) -> None:
        super().__init__(
            "The job's files were deleted from the server's state folder, or cut short. "
            "Send the archive again, and remove jobs only with DELETE /v1/jobs/ID."
        )


class FormatUnavailableError(ServiceError):
    code = "format_unavailable"
    status = 406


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

    @classmethod
    def of_image(cls) -> "CrashError":
        return cls(
            "The server died each time that it scored this image, which was given up. "
            "Export it afresh, or give the server more memory."
        )


class JobsUnavailableError(ServiceError):
    code = "jobs_unavailable"
    status = 503
    headers: ClassVar = {"Retry-After": "2"}


class StoreBusyError(JobsUnavailableError):
    """Says nothing about any one job."""


class StoreLostError(JobsUnavailableError):
    def __init__(self) -> None:
        super().__init__(
            "Files were deleted from the server's state folder, and it is opening its job store "
            "again. Retry in a moment."
        )


class DiskFullError(ServiceError):
    code = "disk_full"
    status = 507

    def __init__(self) -> None:
        super().__init__(
            "The disk that holds the server's jobs is full. "
            "Delete old jobs or free some space there, and send the archive again."
        )
