"""The application on a loopback port, where it can be reached only under path prefixes."""

import socket
import threading
from contextlib import contextmanager
from typing import NamedTuple

import httpx
import uvicorn
from starlette.responses import Response
from starlette.routing import Mount, Router

from .server import PATIENCE, wait_until

PROXIED, MOUNTED = "/proxied", "/mounted"


class Prefixed(NamedTuple):
    url: str  # with a prefix
    client: httpx.Client


@contextmanager
def under_prefixes(app):
    """Gives the origin. Under PROXIED the application is not told its prefix, as behind nginx."""
    mounted = Router([Mount(MOUNTED, app)], default=Response(status_code=404))

    async def proxy(scope, receive, send):
        if not scope["path"].startswith(PROXIED):
            return await mounted(scope, receive, send)
        path = scope["path"].removeprefix(PROXIED) or "/"
        return await app(scope | {"path": path, "raw_path": path.encode()}, receive, send)

    server = uvicorn.Server(uvicorn.Config(proxy, lifespan="off", log_config=None, ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            wait_until(lambda: server.started)
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join(PATIENCE)
