"""What a failure of Ray becomes for the user."""

import re

from ...models.base.errors import LaplaceServeError


class ClusterError(LaplaceServeError):
    """A Ray cluster cannot be reached, or cannot do the work."""

    code = "cluster_unavailable"


def short_message(error: BaseException) -> str:
    """Ray's message, without colours and without a worker's traceback."""
    lines = re.sub(r"\x1b\[\d+m", "", str(error)).strip().splitlines() or [repr(error)]
    if any(line.startswith('  File "') for line in lines):
        lines = lines[-1:]
    return " ".join(map(str.strip, lines))
