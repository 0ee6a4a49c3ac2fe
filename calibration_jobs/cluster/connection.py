"""Join a Ray cluster for the length of a job, quietly, and explain what goes wrong."""

import logging
import os
import re
import socket
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...models.errors import LaplaceServeError, SettingsError
from ...models.extras import require

if TYPE_CHECKING:
    from .nodes import Cluster

_CONNECT_SECONDS = 5
_CORE_LOG_LEVEL = "RAY_BACKEND_LOG_LEVEL"
_START = "Start it with `ray start --head`, and give the address that this prints."


class ClusterError(LaplaceServeError):
    """A Ray cluster cannot be reached, or cannot do the work."""

    code = "cluster_unavailable"


@contextmanager
def connect(address: str | None, device: str) -> Iterator["Cluster | None"]:
    """None for no address. A connection that the caller has made is used, and left open."""
    if address is None:
        yield None
        return
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", module=r"ray(\.|$)")
        # There is no other way yet to limit the retries of a shard.
        warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")
        require("ray.data", extra="ray", purpose="--ray")
        import ray
        from ray.exceptions import RayError

        from .nodes import survey

        stack.enter_context(_quiet_console())
        if not ray.is_initialized():
            stack.callback(ray.shutdown)
            _join(ray, address)
        try:
            yield survey(device)
        except RayError as error:
            raise ClusterError(
                f"The Ray cluster failed: {_gist(error)}\nNothing was written. Ray's logs say "
                "more; by default they are in /tmp/ray/session_latest/logs on each node."
            ) from error


def check_reachable(address: str | None) -> None:
    """Call it before any long work. Ray itself would keep trying for minutes."""
    if address is None:
        return
    require("ray", extra="ray", purpose="--ray")
    if address == "auto":
        return
    match = re.fullmatch(r"\[?([\w.:-]+?)\]?:(\d{1,5})", address)
    if not match or int(match[2]) > 65535:
        raise SettingsError(
            f"--ray is {address!r}. Give the head node's HOST:PORT, or auto, and run the command "
            "on a node of the cluster: Ray Data does not work through a ray:// or http:// address."
        )
    try:
        socket.create_connection((match[1], int(match[2])), _CONNECT_SECONDS).close()
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise ClusterError(f"No Ray cluster answers at {address}: {cause}. {_START}") from None


def _join(ray: Any, address: str) -> None:
    try:
        with _quiet_core():
            ray.init(address, log_to_driver=False, configure_logging=False)
    except (OSError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        raise ClusterError(
            f"Cannot join a Ray cluster at {address}: {_gist(error.__cause__ or error)}\n"
            "Run the command on a node of a running cluster, with the same Python and Ray."
        ) from error


@contextmanager
def _quiet_core() -> Iterator[None]:
    """Ray's C++ core prints remarks on a healthy run as errors, and announces a change of level."""
    with ExitStack() as stack:
        if _CORE_LOG_LEVEL not in os.environ:
            os.environ[_CORE_LOG_LEVEL] = "fatal"
            stack.callback(os.environ.pop, _CORE_LOG_LEVEL)
            stderr = os.dup(2)
            stack.callback(os.close, stderr)
            stack.callback(os.dup2, stderr, 2)
            with Path(os.devnull).open("wb") as nowhere:
                os.dup2(nowhere.fileno(), 2)
        yield


@contextmanager
def _quiet_console() -> Iterator[None]:
    """Ray Data's log file still gets everything."""
    handlers = [
        handler
        for name in ("ray", "ray.data")
        for handler in logging.getLogger(name).handlers
        if isinstance(handler, logging.StreamHandler)
    ]

    def never(record: logging.LogRecord) -> bool:
        return False

    for handler in handlers:
        handler.addFilter(never)
    try:
        yield
    finally:
        for handler in handlers:
            handler.removeFilter(never)


def _gist(error: BaseException) -> str:
    """Ray's message, without colours and without a worker's traceback."""
    lines = re.sub(r"\x1b\[\d+m", "", str(error)).strip().splitlines() or [repr(error)]
    if any(line.startswith('  File "') for line in lines):
        lines = lines[-1:]
    return " ".join(map(str.strip, lines))
