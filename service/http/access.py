"""Who may call the server.

Once there are API keys, all but the health checks need one. With none, any program may call, but
no other site's page through a visitor's browser, and only this machine may reach the stored images.
"""

import hashlib
import hmac
import ipaddress
import logging
from collections.abc import Callable, Collection, Iterator
from functools import cached_property, lru_cache
from typing import NamedTuple

from starlette.requests import HTTPConnection
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ...models.base.errors import quoted
from ..base.errors import (
    CrossSiteError,
    PrivateStoreError,
    ServiceError,
    UnauthorizedError,
    UnknownHostError,
)
from ..base.settings import Settings, variable
from .responses import error_response, route_path

logger = logging.getLogger(__name__)

HEALTH_PATHS = frozenset(
    {"/healthz", "/readyz", "/v2/health/live", "/v2/health/ready"}
    | {f"/inference.GRPCInferenceService/{method}" for method in ("ServerLive", "ServerReady")}
    | {f"/grpc.health.v1.Health/{method}" for method in ("Check", "Watch")}
)
_STORE_PATH = "/v1/flagged"
_OWNER = "laplace_serve.key_owner"
_COOKIE = "laplace_serve_pages"
_SHORT_KEY = 16
_READING = frozenset({"GET", "HEAD", "OPTIONS"})
# For a proxy that rewrites Host. A browser lets no other site's page add a header.
_OF_OUR_PAGES = frozenset({b"x-laplace-serve-page", b"x-laplace-serve-trial"})
_FORWARDING = (b"x-forwarded-", b"forwarded", b"via", b"x-real-ip")


class Site(NamedTuple):
    """What a browser loads."""

    pages: Collection[str]  # the paths that a person opens
    files: frozenset[str]  # those, and the paths of all that they load
    sign_in: Callable[[str], Response]  # in place of the page at a path


def open_paths(settings: Settings, site: Site) -> frozenset[str]:
    """Those that need no key."""
    metrics = ["/metrics"] if settings.open_metrics else []
    return HEALTH_PATHS.union(metrics, site.files if settings.open_docs else ())


def key_owner(scope: Scope) -> str | None:
    """A lasting name for the request's key that does not reveal it. None where none is needed."""
    return scope.get(_OWNER)


def may_see_paths(scope: Scope, settings: Settings) -> bool:
    """Whether the caller has a key or is on this machine, and so may learn the server's paths."""
    if settings.accepted_keys:
        return key_owner(scope) is not None
    address = (scope.get("client") or ("",))[0]
    return _is_loopback(address) and not _is_proxied(scope, dict(scope["headers"]))


def may_see_store(scope: Scope, settings: Settings) -> bool:
    """With no key, only this machine may, unless the store was opened."""
    return bool(settings.accepted_keys) or settings.open_store or not _came_over_network(scope)


def possible_owners(settings: Settings) -> Iterator[str | None]:
    """All that `key_owner` can give on this server."""
    yield from (_Key(key).owner for key in settings.accepted_keys)
    if not settings.accepted_keys:
        yield None


def warn_of_exposure(settings: Settings) -> None:
    if not settings.accepted_keys and not _is_loopback(settings.host):
        logger.warning(
            "Listening on %s with no API key: anyone who can reach the port can use the server. "
            "Set %s or --api-key-file.",
            settings.host,
            variable("api_keys"),
        )
    if short := sum(len(key) < _SHORT_KEY for key in settings.accepted_keys):
        logger.warning(
            "API keys with fewer than %d characters can be guessed, and this server has %d. "
            "Make a better one with: openssl rand -hex 24",
            _SHORT_KEY,
            short,
        )


class _Key:
    def __init__(self, text: str) -> None:
        self._text = text
        # Digests are compared, so that the time taken does not tell even a key's length.
        self.digest = hashlib.sha256(text.encode()).digest()

    @cached_property
    def owner(self) -> str:
        # Jobs are stored under this name: another formula would orphan them.
        return _slow_hash(self._text, b"laplace-serve key owner")


class RequireKey:
    """Answers from the headers alone, so that a stranger's body is never held.

    A browser cannot add a header when it loads a page. So a key, shown once, earns a cookie that
    opens the pages and nothing else: no other site can make the browser call the API with it.
    """

    def __init__(self, app: ASGIApp, settings: Settings, site: Site) -> None:
        self._app, self._site, self._open_paths = app, site, open_paths(settings, site)
        keys = settings.accepted_keys
        self._keys = [_Key(key) for key in keys]
        # The same on every replica, and void once the keys change.
        self._pass = _slow_hash("\n".join(sorted(keys)), b"laplace-serve pages").encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or (path := route_path(scope)) in self._open_paths:
            return await self._app(scope, receive, send)
        offered = _offered_keys(scope)
        if key := self._find(offered):
            scope[_OWNER] = key.owner
            if path in self._site.pages:
                send = self._with_cookie(send)
        elif not (path in self._site.files and not offered and self._has_cookie(scope)):
            return await self._refusal(scope, has_key=bool(offered))(scope, receive, send)
        return await self._app(scope, receive, send)

    def _find(self, offered: list[bytes]) -> _Key | None:
        for text in offered:
            digest = hashlib.sha256(text).digest()
            if matches := [key for key in self._keys if hmac.compare_digest(key.digest, digest)]:
                return matches[0]
        return None

    def _refusal(self, scope: Scope, *, has_key: bool) -> Response:
        accepted = HTTPConnection(scope).headers.get("accept", "")
        if route_path(scope) in self._site.pages and "text/html" in accepted:
            return self._site.sign_in(route_path(scope))
        cause = "The API key is not one of this server's." if has_key else "An API key is needed."
        remedy = "Send a key in the header 'Authorization: Bearer KEY' or 'X-API-Key: KEY'."
        return error_response(scope, UnauthorizedError(f"{cause} {remedy}"))

    def _has_cookie(self, scope: Scope) -> bool:
        cookie = HTTPConnection(scope).cookies.get(_COOKIE, "")
        return hmac.compare_digest(cookie.encode(), self._pass)

    def _with_cookie(self, send: Send) -> Send:
        cookie = b"%b=%b; HttpOnly; SameSite=Lax" % (_COOKIE.encode(), self._pass)

        async def send_with_cookie(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], (b"set-cookie", cookie)]
            await send(message)

        return send_with_cookie


class RefuseOtherSites:
    """For a server with no key. With one, no site can make a browser send it."""

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app, self._settings, self._is_local = app, settings, _is_loopback(settings.host)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and (error := self._fault(scope)):
            return await error_response(scope, error)(scope, receive, send)
        return await self._app(scope, receive, send)

    def _fault(self, scope: Scope) -> ServiceError | None:
        settings, headers = self._settings, dict(scope["headers"])
        name = _public_name(headers.get(b"host", b""))
        if name and name not in settings.allowed_hosts and self._may_be_rebound(scope, headers):
            return UnknownHostError(
                f"This server has no API key, and does not answer to the name {quoted(name)}, "
                "which another site could point at it. Call it as localhost or by its address. "
                "If the name is yours, add it to --allowed-hosts, or set an API key."
            )
        is_for_store = settings.flagged_dir and route_path(scope).startswith(_STORE_PATH)
        if is_for_store and not may_see_store(scope, settings):
            return PrivateStoreError(
                "This server has no API key, so only its own machine may reach the stored images. "
                "Start it with --api-key-file, or with --open-store if something else guards it."
            )
        if scope["method"] in _READING or not _is_cross_site(headers):
            return None
        origin = headers.get(b"origin", b"null").decode("latin-1")
        if origin in settings.allowed_origins:
            return None
        return CrossSiteError(
            f"A page of another site, {quoted(origin)}, sent this request to a server with no API "
            "key. If the site is yours, add it to --allowed-origins, or set an API key."
        )

    def _may_be_rebound(self, scope: Scope, headers: dict[bytes, bytes]) -> bool:
        if route_path(scope) in HEALTH_PATHS:
            return False
        if self._settings.allowed_hosts:
            return True
        # A mounted application listens wherever its host does, whatever the settings say.
        return (
            self._is_local and _is_loopback(_own_address(scope)) and not _is_proxied(scope, headers)
        )


def _own_address(scope: Scope) -> str:
    """Where the request arrived. Unlike the client's address, no header can change it."""
    return (scope.get("server") or ("",))[0]


def _came_over_network(scope: Scope) -> bool:
    try:
        return not _parse_address(_own_address(scope)).is_loopback
    except ValueError:  # A Unix socket, or a test client.
        return False


@lru_cache(64)
def _public_name(host: bytes) -> str | None:
    """None for what nobody can register: an address, a name with no dot, or a reserved one."""
    name = host.decode("latin-1").lower().partition(":")[0]
    if "." not in name or name.rstrip(".").rpartition(".")[2] in ("localhost", "internal"):
        return None
    return None if name.replace(".", "").isdecimal() else name.rstrip(".")


def _is_proxied(scope: Scope, headers: dict[bytes, bytes]) -> bool:
    """A page can forge X-Forwarded-For, but not drop its browser's Connection, as a proxy does."""
    # Nor can it add these two, of which a browser sends the second to a public name only by HTTPS.
    is_vouched_for = b"via" in headers or b"sec-fetch-site" in headers
    if headers.get(b"connection", b"").lower() == b"keep-alive" and not is_vouched_for:
        return False
    return scope["http_version"] == "1.0" or any(name.startswith(_FORWARDING) for name in headers)


def _is_cross_site(headers: dict[bytes, bytes]) -> bool:
    if site := headers.get(b"sec-fetch-site"):  # Browsers send it only to HTTPS and loopback.
        return site not in (b"same-origin", b"none")
    if b"origin" not in headers or not _OF_OUR_PAGES.isdisjoint(headers):
        return False
    own = headers.get(b"host"), headers.get(b"x-forwarded-host")
    return headers[b"origin"].partition(b"://")[2] not in own


def _offered_keys(scope: Scope) -> list[bytes]:
    """Both headers count, because a gateway may use Authorization for a token of its own."""
    headers = dict(scope["headers"])
    scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
    offered = (headers.get(b"x-api-key", b""), token if scheme.lower() == b"bearer" else b"")
    return [key for key in map(bytes.strip, offered) if key]


def _slow_hash(secret: str, purpose: bytes) -> str:
    """Slow, so that whoever reads a log or the job store cannot cheaply try guesses against it."""
    return hashlib.pbkdf2_hmac("sha256", secret.encode(), purpose, 50_000, 16).hex()


def _is_loopback(host: str) -> bool:
    try:
        return _parse_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _parse_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    """On `--host ::`, an IPv4 address comes in IPv6's form."""
    address = ipaddress.ip_address(host.strip("[]"))
    return getattr(address, "ipv4_mapped", None) or address
