"""Takes up the connections that wait on the listening socket."""

import asyncio
import socket
from collections.abc import Callable


async def accept_waiting(
    listener: socket.socket, protocol: Callable[[], asyncio.Protocol], limit: int
) -> None:
    """libuv accepts one for each turn of the loop, and under overload the turns are long.

    New clients, and so every probe, would wait in the kernel for seconds before their answer.
    """
    waiting = []
    try:
        while len(waiting) < limit:
            waiting.append(listener.accept()[0])
    except OSError:  # There are no more, or no file descriptors for them.
        pass
    connect = asyncio.get_running_loop().connect_accepted_socket
    await asyncio.gather(*(connect(protocol, each) for each in waiting), return_exceptions=True)
