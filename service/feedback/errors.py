"""Why one piece of feedback is refused."""

from ..errors import ServiceError


class InvalidIdError(ServiceError):
    code = "invalid_id"
    status = 422


class UnknownLabelError(ServiceError):
    code = "unknown_label"
    status = 422
