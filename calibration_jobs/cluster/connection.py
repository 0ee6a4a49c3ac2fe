"""Join a Ray cluster for the length of a job, quietly, and explain what goes wrong.

What a failure of Ray becomes for the user.
"""

import logging
import re
import socket
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from ...models.base.errors import LaplaceServeError, SettingsError, require

if TYPE_CHECKING:
    from .workers import Cluster


class ClusterError(LaplaceServeError):
    """A Ray cluster cannot be reached, or cannot do the work."""

    code = "cluster_unavailable"


def short_message(error: BaseException) -> str:
    """Ray's message, without colours and without a worker's traceback."""
    lines = re.sub(r"\x1b\[\d+m", "", str(error)).strip().splitlines() or [repr(error)]
    if any(line.startswith('  File "') for line in lines):
        lines = lines[-1:]
    return " ".join(map(str.strip, lines))


_CONNECT_SECONDS = 5
_HTTP2_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_START = "Start it with `ray start --head`, and give the address that this prints."


@contextmanager
def connect(address: str | None, device: str) -> Iterator["Cluster | None"]:
    """None for no address. A connection that the caller has made is used, and left open."""
    if address is None:
        yield None
        return
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", module=r"ray(\.|$)")
        # There is no other way yet to turn Ray's own retries off.
        warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")
        require("ray.data", extra="ray", purpose="--ray")
        import ray
        from ray.exceptions import RayError

        from .workers import inspect_cluster

        stack.enter_context(_quiet_console())
        if not ray.is_initialized():
            stack.callback(ray.shutdown)
            _join(ray, address)
        try:
            yield inspect_cluster(device)
        except RayError as error:
            raise ClusterError(
                f"The Ray cluster failed: {short_message(error)}\nNothing was written. Ray's "
                "logs say more; by default they are in /tmp/ray/session_latest/logs on each node."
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
        with socket.create_connection((match[1], int(match[2])), _CONNECT_SECONDS) as connection:
            connection.sendall(_HTTP2_GREETING)
            reply = connection.recv(1)
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise ClusterError(f"No Ray cluster answers at {address}: {cause}. {_START}") from None
    if reply in (b"H", b"<"):  # HTTP/1 or a page, where gRPC answers in binary.
        raise ClusterError(
            f"{address} is a web server, perhaps Ray's dashboard. Give the port that `ray start "
            "--head` prints, which is 6379 by default."
        )


def _join(ray: Any, address: str) -> None:
    try:
        ray.init(address, log_to_driver=False, configure_logging=False)
    except (OSError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        raise ClusterError(
            f"Cannot join a Ray cluster at {address}: {short_message(error.__cause__ or error)}\n"
            "Run the command on a node of a running cluster, with the same Python and Ray."
        ) from error


@contextmanager
def _quiet_console() -> Iterator[None]:
    """Ray's log files still get everything."""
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
