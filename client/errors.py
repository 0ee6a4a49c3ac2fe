"""Why a call to a server failed."""

from collections.abc import Sequence
from typing import Any

from ..models.base.errors import LaplaceServeError
from ..models.results import Failure, Prediction


class CallError(LaplaceServeError):
    # From `predict_batch`: those of the first images, which were finished before it failed.
    results: Sequence[Prediction | Failure] = ()


class ServerError(CallError):
    """An error reply. `code` is the server's own, or else `unexpected_reply`."""

    def __init__(self, message: str, code: str, status: int) -> None:
        super().__init__(message)
        self.code, self.status = code, status

    def __reduce__(self) -> tuple[Any, ...]:
        """For the way back from a worker process."""
        return type(self), (str(self), self.code, self.status), vars(self)


class UnreachableError(CallError):
    """No whole reply came."""

    code = "unreachable"
