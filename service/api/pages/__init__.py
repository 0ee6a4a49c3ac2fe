"""What a browser loads: the pages, their scripts and their styles. None needs another host."""

import base64
import hashlib
import re
from collections.abc import Awaitable, Callable
from functools import cache
from importlib.resources import files

from fastapi import APIRouter
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from ...base.errors import UnauthorizedError
from ...http.access import Site

# The addresses that a person opens, and their files.
_PAGES = {
    "/": "try-it.html",
    "/overview": "overview.html",
    "/review": "review.html",
    "/flagged": "flagged.html",
    "/docs": "docs.html",
}
# These files are only what goes into layout.html, under this heading.
_HEADINGS = {
    "try-it.html": "laplace-serve",
    "overview.html": "Overview",
    "review.html": "Review",
    "flagged.html": "Gallery",
}
_OWN_ASSETS = [
    each.name
    for each in (files(__name__) / "static").iterdir()
    if each.name.endswith((".css", ".js"))
]
_SWAGGER_ASSETS = ["swagger-ui.css", "swagger-ui-bundle.js"]
_FILES = _PAGES | {f"/static/{name}": name for name in _OWN_ASSETS + _SWAGGER_ASSETS}

# A page takes another file in by a comment with its name.
_INCLUDE = re.compile(r"(?:<!--|/\*)([\w-]+\.(?:html|css|js))(?:-->|\*/)")
_MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}


def routes() -> APIRouter:
    router = APIRouter()
    for path, name in _FILES.items():
        router.add_route(path, _endpoint(path, name), methods=["GET"], include_in_schema=False)
    return router


def site() -> Site:
    return Site(_PAGES.keys(), frozenset({*_FILES, "/openapi.json"}), _sign_in_page)


def _sign_in_page(path: str) -> Response:
    """Asks for a key. It carries its own style and script, as its reader can load nothing else."""
    scripts = f"{_hash('sign-in.js')} {_hash('add-slash.js')}"
    headers = _headers(scripts, _hash("style.css")) | UnauthorizedError.headers
    return HTMLResponse(_page(path, "sign-in.html"), UnauthorizedError.status, headers)


def _endpoint(path: str, name: str) -> Callable[[Request], Awaitable[Response]]:
    media_type = _MEDIA_TYPES[name.rpartition(".")[2]]

    async def send_file(_: Request) -> Response:
        headers = _headers(f"'self' {_hash('add-slash.js')}", "'self'")
        content = _page(path, name) if path in _PAGES else _text(name)
        return Response(content, headers=headers, media_type=media_type)

    return send_file


@cache
def _page(path: str, name: str) -> str:
    def included(comment: re.Match[str]) -> str:
        if comment[1] == "add-slash.js":  # Only the root's own name can be the prefix.
            return f"<script>{_text(comment[1])}</script>" if path == "/" else ""
        return _text(comment[1])

    page = _text(name)
    if heading := _HEADINGS.get(name):
        title = heading if path == "/" else f"laplace-serve: {heading.lower()}"
        page = _text("layout.html").format(title=title, heading=heading, content=page)
    own_link = f'<a href="{path.removeprefix("/") or "./"}"'
    return _INCLUDE.sub(included, page).replace(own_link, f'{own_link} aria-current="page"')


@cache
def _text(name: str) -> str:
    package = "fastapi_offline" if name in _SWAGGER_ASSETS else __name__
    return (files(package) / "static" / name).read_text("utf-8")


def _headers(script: str, style: str) -> dict[str, str]:
    return {
        "Content-Security-Policy": (
            f"default-src 'none'; script-src {script}; style-src {style}; img-src blob: data:; "
            "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
        ),
        "X-Content-Type-Options": "nosniff",
        "Referrer-Policy": "no-referrer",
        "Cache-Control": "no-store",
    }


def _hash(name: str) -> str:
    digest = hashlib.sha256(_text(name).encode()).digest()
    return f"'sha256-{base64.b64encode(digest).decode()}'"
