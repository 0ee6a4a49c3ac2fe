"""The listening socket, and the connections that wait on it."""

import asyncio
import errno
import socket
import sys
from collections.abc import Callable
from contextlib import suppress

from ...models.base.errors import SettingsError

BACKLOG = 2048
_OPEN_FILES = 2**16


def allow_more_open_files() -> None:
    """The usual soft limit, 1024, is below what a full queue's connections take."""
    if sys.platform == "win32":
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def listen(host: str, port: int, option: str = "--port") -> socket.socket:
    host = host.strip("[]")
    try:
        listener = socket.create_server(
            (host, port),
            family=socket.AF_INET6 if ":" in host else socket.AF_INET,
            dualstack_ipv6=host == "::" and socket.has_dualstack_ipv6(),
            backlog=BACKLOG,
        )
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise SettingsError(
                f"Port {port} on {host} is in use. Stop what runs there, or give another {option}."
            ) from None
        raise SettingsError(
            f"Cannot listen on {host}, port {port}: {error.strerror}. Check --host and {option}."
        ) from None
    listener.setblocking(False)
    # Connections inherit this. Without it, a reply's body can wait 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    if host in ("0.0.0.0", "::"):
        host = "localhost"
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


async def accept_waiting(listener: socket.socket, protocol: Callable[[], asyncio.Protocol]) -> None:
    """libuv accepts one for each turn of the loop, and under overload the turns are long.

    New clients, and so every probe, would wait in the kernel for seconds before their answer.
    """
    waiting = []
    try:
        while len(waiting) < BACKLOG:
            waiting.append(listener.accept()[0])
    except OSError:  # There are no more, or no file descriptors for them.
        pass
    connect = asyncio.get_running_loop().connect_accepted_socket
    await asyncio.gather(*(connect(protocol, each) for each in waiting), return_exceptions=True)
