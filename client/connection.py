"""Requests to one server: its key, time limits, retries and error replies."""

import json
import os
import random
import time
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from email.utils import parsedate_to_datetime
from typing import IO, Any

import httpx

from ..models.base.errors import LaplaceServeError, SettingsError
from ..models.results import Failure, Prediction

_CONNECT_SECONDS = 5
_SHORTEST_RETRY_SECONDS = 0.1
_Query = Mapping[str, Any] | None  # A value of None is left out.


class CallError(LaplaceServeError):
    """A call to a server failed."""

    # From `predict_batch`: those of the first images, which were finished before it failed.
    results: Sequence[Prediction | Failure] = ()


class ServerError(CallError):
    """An error reply. `code` is the server's own, or else `unexpected_reply`."""

    def __init__(self, message: str, code: str, status: int) -> None:
        super().__init__(message)
        self.code, self.status = code, status

    def __reduce__(self) -> tuple[Any, ...]:
        """For the way back from a worker process."""
        return type(self), (str(self), self.code, self.status), vars(self)


class UnreachableError(CallError):
    """No whole reply came."""

    code = "unreachable"


class Connection:
    """For any thread or process. It follows no redirect, which would hand the key on."""

    def __init__(self, url: str, api_key: str | None, timeout: float, retry_for: float) -> None:
        if not (0 < timeout < 1e9 and retry_for >= 0):
            raise SettingsError(
                "Give seconds: a finite timeout over 0, and retry_for of 0 or more."
            )
        base = _base_url(url)
        self.address = str(base.copy_with(userinfo=b"")).rstrip("/")  # for messages
        self._timeout, self.retry_for = timeout, retry_for
        self._base, self._api_key = base, api_key
        self._pools = {os.getpid(): self._new_pool()}
        weakref.finalize(self, _close_own, self._pools)

    def __reduce__(self) -> tuple[Any, ...]:
        return Connection, (str(self._base), self._api_key, self._timeout, self.retry_for)

    def _new_pool(self) -> httpx.Client:
        return httpx.Client(
            base_url=self._base,
            headers=_key_header(self._api_key),
            timeout=httpx.Timeout(self._timeout, connect=min(self._timeout, _CONNECT_SECONDS)),
        )

    @property
    def _http(self) -> httpx.Client:
        """One for each process: on a socket from before a fork, any of them may get the reply."""
        process = os.getpid()
        return self._pools.get(process) or self._pools.setdefault(process, self._new_pool())

    def close(self) -> None:
        _close_own(self._pools)

    def call(
        self, method: str, path: str, query: _Query = None, *, retries: bool = True, **body: Any
    ) -> Any:
        """The reply's JSON object, or None if it has no content. `body` is as httpx takes it."""
        with self._reply(method, path, query, body, retries) as reply:
            if reply.status_code == 204:
                return None
            with suppress(ValueError):
                if isinstance(content := json.loads(reply.read()), dict):
                    return content
            raise self._unexpected(reply)

    def download(
        self, path: str, query: _Query, media_type: str | tuple[str, ...], to: IO[bytes]
    ) -> None:
        with self._reply("GET", path, query, {}) as reply:
            if not reply.headers.get("content-type", "").startswith(media_type):
                raise self._unexpected(reply)
            for block in reply.iter_bytes():
                to.write(block)

    @contextmanager
    def _reply(
        self, method: str, path: str, query: _Query, body: dict[str, Any], retries: bool = True
    ) -> Iterator[httpx.Response]:
        given = {name: value for name, value in (query or {}).items() if value is not None}
        try:
            with closing(self._send(method, path, body | {"params": given}, retries)) as reply:
                yield reply
        except httpx.RequestError as error:
            raise UnreachableError(self._explain(error)) from None

    def _send(self, method: str, path: str, parts: dict[str, Any], retries: bool) -> httpx.Response:
        """Sends again only what the server has refused, so that nothing is done twice."""
        deadline = wait = None
        while True:
            try:
                request = self._http.build_request(method, path, **parts)
                reply = self._http.send(request, stream=True)
            except httpx.ConnectError as error:
                if wait is None:  # Otherwise it asked us to come back, and may be restarting.
                    raise
                refusal = error
            else:
                if reply.is_success:
                    return reply
                with closing(reply):
                    refusal, wait = self._refusal(reply), _retry_after(reply)
            now = time.monotonic()
            deadline = deadline or now + self.retry_for
            if wait is None or not retries or now + wait > deadline:
                raise refusal
            # Spread, so that clients which were refused together do not return together.
            time.sleep(min(wait * random.uniform(1, 1.25), deadline - now))

    def _refusal(self, reply: httpx.Response) -> ServerError:
        try:
            error = json.loads(reply.read())["error"]
            return ServerError(error["message"], error["code"], reply.status_code)
        except (ValueError, KeyError, TypeError):
            return self._unexpected(reply)

    def _unexpected(self, reply: httpx.Response) -> ServerError:
        target = f" to {reply.headers['location']}" if reply.has_redirect_location else ""
        return ServerError(
            f"{self.address} answered {reply.status_code} {reply.reason_phrase}{target}, and not "
            "as laplace-serve does. Check the address, and any proxy in front of the server.",
            "unexpected_reply",
            reply.status_code,
        )

    def _explain(self, error: httpx.RequestError) -> str:
        if isinstance(error, httpx.ConnectError | httpx.ConnectTimeout):
            return f"Cannot reach {self.address}: {error}. Check the address, and that it serves."
        if isinstance(error, httpx.TimeoutException):
            return f"{self.address} was silent for {self._timeout:g} s. Check the server."
        cause = str(error).rstrip(".") or "it was closed"
        return f"The connection to {self.address} broke: {cause}. Check the server, and try again."


def _close_own(pools: dict[int, httpx.Client]) -> None:
    """An inherited pool is never touched: a thread of the parent may have held its lock."""
    if pool := pools.get(os.getpid()):
        pool.close()


def _base_url(url: str) -> httpx.URL:
    with suppress(httpx.InvalidURL):
        base = httpx.URL(url if "://" in url else f"http://{url}")
        is_plain = base.host and (base.port or 0) < 2**16 and not (base.query or base.fragment)
        if base.scheme in ("http", "https") and is_plain:
            return base
    raise SettingsError("The server's address is not like http://HOST:PORT or https://HOST/PREFIX.")


def _key_header(api_key: str | None) -> dict[str, str]:
    if not (key := (api_key or "").strip()):  # A key that is read from a file ends in a newline.
        return {}
    if not (key.isascii() and key.isprintable()):
        raise SettingsError("The API key has a line break or a character beyond ASCII. Check it.")
    return {"X-API-Key": key}


def _retry_after(reply: httpx.Response) -> float | None:
    """In seconds. A proxy may give a date."""
    if reply.status_code not in (429, 503):
        return None
    text = reply.headers.get("retry-after", "")
    try:
        wait = (
            float(text) if text.isdigit() else parsedate_to_datetime(text).timestamp() - time.time()
        )
    except (ValueError, OverflowError):
        return None
    return max(wait, _SHORTEST_RETRY_SECONDS)
