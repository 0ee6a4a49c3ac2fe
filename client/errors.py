"""Why a call to a server failed."""

from typing import Any

from ..models.base.errors import LaplaceServeError


class ServerError(LaplaceServeError):
    """An error reply. `code` is the server's own, or else `unexpected_reply`."""

    def __init__(self, message: str, code: str, status: int) -> None:
        super().__init__(message)
        self.code, self.status = code, status

    def __reduce__(self) -> tuple[Any, ...]:
        """For the way back from a worker process."""
        return type(self), (str(self), self.code, self.status)


class UnreachableError(LaplaceServeError):
    """No whole reply came."""

    code = "unreachable"
