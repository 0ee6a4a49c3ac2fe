"""What a browser loads: the try-it page, /docs and /flagged. None needs another host."""

import base64
import hashlib
from collections.abc import Awaitable, Callable
from functools import cache
from importlib.resources import files

from fastapi import APIRouter
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from ...base.errors import UnauthorizedError
from ...http.access import Site

# The addresses that a person opens, and their files.
_PAGES = {"/": "try-it.html", "/docs": "docs.html", "/flagged": "flagged.html"}
_OWN_ASSETS = ("style.css", "try-it.js", "card.js", "api.js", "docs.js", "flagged.js", "words.js")
_SWAGGER_ASSETS = ("swagger-ui.css", "swagger-ui-bundle.js")
_FILES = _PAGES | {f"/static/{name}": name for name in _OWN_ASSETS + _SWAGGER_ASSETS}

_MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}


def routes() -> APIRouter:
    router = APIRouter()
    for path, name in _FILES.items():
        router.add_route(path, _endpoint(name), methods=["GET"], include_in_schema=False)
    return router


def site() -> Site:
    return Site(_PAGES.keys(), frozenset({*_FILES, "/openapi.json"}), _sign_in_page)


def _sign_in_page() -> Response:
    """Asks for a key. It carries its own style and script, as its reader can load nothing else."""
    page, style, script = map(_text, ("sign-in.html", "style.css", "sign-in.js"))
    page = page.replace("/*style*/", style).replace("/*script*/", script)
    headers = _headers(script=_hash(script), style=_hash(style)) | UnauthorizedError.headers
    return HTMLResponse(page, UnauthorizedError.status, headers)


def _endpoint(name: str) -> Callable[[Request], Awaitable[Response]]:
    media_type = _MEDIA_TYPES[name.rpartition(".")[2]]

    async def send_file(_: Request) -> Response:
        return Response(_text(name), headers=_headers(), media_type=media_type)

    return send_file


@cache
def _text(name: str) -> str:
    package = "fastapi_offline" if name in _SWAGGER_ASSETS else __name__
    return (files(package) / "static" / name).read_text("utf-8")


def _headers(script: str = "'self'", style: str = "'self'") -> dict[str, str]:
    return {
        "Content-Security-Policy": (
            f"default-src 'none'; script-src {script}; style-src {style}; img-src blob: data:; "
            "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
        ),
        "X-Content-Type-Options": "nosniff",
        "Referrer-Policy": "no-referrer",
        "Cache-Control": "no-store",
    }


def _hash(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
