"""Why a request is refused, or a job fails. Each error carries its code and its HTTP status."""

import difflib
from collections.abc import Collection
from typing import TYPE_CHECKING, Any, ClassVar

from ...models.base.errors import ImageError, ImageTooLargeError, LaplaceServeError, SettingsError

if TYPE_CHECKING:
    from ...models.predictor import Predictor


class ServiceError(LaplaceServeError):
    code = "internal_error"
    status = 500
    headers: ClassVar[dict[str, str]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """For another process, with the message as it is, whatever the constructor takes."""
        return _with_message, (type(self), str(self))


def _with_message(kind: type[ServiceError], message: str) -> ServiceError:
    return kind.__new__(kind, message)


class MalformedBodyError(ServiceError):
    code = "malformed_body"
    status = 400


class UnauthorizedError(ServiceError):
    code = "unauthorized"
    status = 401
    headers: ClassVar = {"WWW-Authenticate": "Bearer"}


class CrossSiteError(ServiceError):
    code = "cross_site_request"
    status = 403


class UnknownHostError(ServiceError):
    code = "unknown_host"
    status = 403


class PrivateStoreError(ServiceError):
    code = "store_needs_key"
    status = 403


class UnknownModelError(ServiceError):
    code = "model_not_found"
    status = 404


class NoCandidateError(ServiceError):
    code = "no_candidate"
    status = 404


class UnknownRouteError(ServiceError):
    code = "not_found"
    status = 404


class WrongMethodError(ServiceError):
    code = "method_not_allowed"
    status = 405


class SlowUploadError(ServiceError):
    code = "upload_timeout"
    status = 408
    headers: ClassVar = {"Connection": "close"}


class BodyTooLargeError(ServiceError):
    code = "body_too_large"
    status = 413


class TooManyImagesError(ServiceError):
    code = "too_many_images"
    status = 413


class UnsupportedEncodingError(ServiceError):
    code = "unsupported_encoding"
    status = 415
    headers: ClassVar = {"Accept-Encoding": "gzip, deflate"}


class InvalidRequestError(ServiceError):
    code = "invalid_request"
    status = 422


class OverloadedError(ServiceError):
    code = "overloaded"
    status = 429
    headers: ClassVar = {"Retry-After": "1"}


class ClientLeftError(ServiceError):
    code = "client_left"
    status = 499  # As in nginx. Only logs and metrics ever see it.

    def __init__(self) -> None:
        super().__init__("The client left before its answer.")


class ShuttingDownError(ServiceError):
    code = "shutting_down"
    status = 503
    headers: ClassVar = {"Retry-After": "1"}

    def __init__(self) -> None:
        super().__init__("The server is shutting down. Send the request again.")


class ModelUnavailableError(ServiceError):
    code = "model_unavailable"
    status = 503
    headers: ClassVar = {"Retry-After": "2"}


class EngineDownError(ModelUnavailableError):
    def __init__(self, predictor: "Predictor") -> None:
        super().__init__(
            f"The engine of {predictor.name!r} {predictor.version} has failed on "
            f"{predictor.engine.device}, and the server is reloading it. Retry in a moment. "
            "If it lasts, check the device and restart the server."
        )


class DeadlineError(ServiceError):
    code = "deadline_exceeded"
    status = 504


class InvalidIdError(ServiceError):
    code = "invalid_id"
    status = 422


class UnknownLabelError(ServiceError):
    code = "unknown_label"
    status = 422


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
    code = "archive_too_large"
    status = 413


class InvalidArchiveError(ServiceError):
    code = "invalid_archive"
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


class JobsOffError(JobsUnavailableError):
    headers: ClassVar = {}  # Waiting would not help.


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


def status_of(error: LaplaceServeError) -> int:
    if isinstance(error, ServiceError):
        return error.status
    if isinstance(error, ImageTooLargeError):
        return 413
    return 422 if isinstance(error, ImageError | SettingsError) else 500


def internal_error() -> ServiceError:
    """For a fault of our own, whose details belong in the log and not in a reply."""
    return ServiceError("The server failed unexpectedly. Its log has the cause.")


def closest(name: str, known: Collection[str]) -> str | None:
    return next(iter(difflib.get_close_matches(name[:60].lower(), known, n=1, cutoff=0.8)), None)
