"""The id that ties a reply to its lines in the log."""

import random
import re
from contextvars import ContextVar

from starlette.types import Scope

# A worker thread cannot see this. It is handed the value, and logs with extra={"request_id": ...}.
request_id: ContextVar[str | None] = ContextVar("request_id", default=None)

_SANE = re.compile(rb"[\w.:+/=@|-]{1,128}")


def identify(scope: Scope) -> bytes:
    """The caller's own id if it is fit for a log, and otherwise a new one."""
    headers = dict(scope["headers"])
    given = headers.get(b"x-request-id")
    if given and _SANE.fullmatch(given):
        token = headers.get(b"authorization", b"").rpartition(b" ")[2]
        if given not in (token, headers.get(b"x-api-key")):
            return given
    return b"%032x" % random.getrandbits(128)  # Unique, not secret: this needs no system call.
