"""Why a request about flagged images is refused."""

from ...base.errors import ServiceError


class StoreOffError(ServiceError):
    code = "flagged_store_off"
    status = 404


class UnknownImageError(ServiceError):
    code = "flagged_not_found"
    status = 404


class MixedExportError(ServiceError):
    code = "mixed_export"
    status = 409


class StoreUnavailableError(ServiceError):
    code = "flagged_store_unavailable"
    status = 503


class LabelConflictError(ServiceError):
    code = "label_conflict"
    status = 409
