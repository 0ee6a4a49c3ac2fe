"""The folder where one server keeps what must outlive its process.

The default is a `server-N`, whose `server.json` says who used it last.
"""

import asyncio
import itertools
import json
import logging
import os
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from ...models.base.errors import LaplaceServeError
from .settings import Settings

logger = logging.getLogger(__name__)

LOCK = "lock"
_LAST_SERVER = "server.json"
_STOPPING = "stopping"


class StateError(LaplaceServeError):
    code = "state_unavailable"


class StateFolder:
    """`path` is set even while a stopping server still holds it, and None if no folder works."""

    def __init__(self, settings: Settings) -> None:
        self._given = self.path = settings.state_dir and settings.state_dir.expanduser().absolute()
        self._lock: FileLock | None = None
        bundle = str(settings.bundle.absolute())
        self._server = {"host": settings.host, "port": settings.port, "bundle": bundle}
        if not self._given:
            try:
                self.claim()
            except StateError as error:
                if not self.path:
                    logger.warning("A restart will make the guard forget its doubts. %s", error)

    def claim(self) -> Path:
        """The folder, locked against other servers until `release` or the end of the process."""
        try:
            if self._lock and self.path:
                return self.path
            if not self._given:
                return self._claim_default()
            if self._try_lock(self._given):
                return self._given
        except (OSError, RuntimeError) as error:  # The latter: there is no home folder.
            raise StateError(
                f"The state folder cannot be written ({error}). "
                "Start the server with --state-dir set to a writable folder."
            ) from None
        raise StateError(
            f"Another server is using the state folder {self._given}. "
            "Stop it, or give each server a --state-dir of its own."
        )

    def announce_release(self) -> None:
        """Tell a successor to wait for this folder, and not to take another."""
        if self._lock and self.path:
            with suppress(OSError):
                (self.path / _STOPPING).touch()

    def release(self) -> None:
        if self._lock:
            self._lock.release()
            self._lock = None

    @asynccontextmanager
    async def held(self) -> AsyncIterator[None]:
        """Keeps other servers out of a default folder, from the moment that it is free."""

        async def claim_once_free() -> None:
            while not (self._given or self._lock):
                with suppress(StateError):
                    self.claim()
                await asyncio.sleep(1)

        claiming = asyncio.create_task(claim_once_free())
        try:
            yield
        finally:
            claiming.cancel()
            self.release()

    def _claim_default(self) -> Path:
        busy, candidates = [], self._candidates()
        while not self._try_lock(folder := next(candidates)):
            if (folder / _STOPPING).exists():
                self.path = folder
                raise StateError(
                    f"The server that has the state folder {folder} is still stopping. "
                    "Retry in a moment: this one then takes its jobs over."
                )
            busy.append(folder)
        if _last_server(folder) != self._server:
            (folder / _LAST_SERVER).write_text(json.dumps(self._server))
            if busy:
                logger.warning(
                    "Another server is using %s, so its jobs are not visible here. "
                    "To take them over once it has stopped, give that folder as --state-dir.",
                    busy[0],
                )
        return folder

    def _candidates(self) -> Iterator[Path]:
        """The folders last used with this port, then those with this bundle, then new ones."""
        base = Path(os.environ.get("XDG_STATE_HOME", ""))
        root = (base if base.is_absolute() else Path.home() / ".local/state") / "laplace-serve"

        def likeness(folder: Path) -> tuple[bool, ...]:
            last = _last_server(folder)
            host, port, bundle = (last.get(key) == value for key, value in self._server.items())
            port = port and self._server["port"] != 0
            return port, port and host, bundle

        known = [folder for folder in sorted(root.glob("server-*")) if any(likeness(folder))]
        yield from sorted(known, key=likeness, reverse=True)
        new = (root / f"server-{number}" for number in itertools.count(1))
        yield from (folder for folder in new if not (folder / _LAST_SERVER).exists())

    def _try_lock(self, folder: Path) -> bool:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = FileLock(folder / LOCK, timeout=0, thread_local=False)
        try:
            lock.acquire()
        except Timeout:
            return False
        self.path, self._lock = folder, lock
        (folder / _STOPPING).unlink(missing_ok=True)
        return True


def _last_server(folder: Path) -> dict[str, object]:
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads((folder / _LAST_SERVER).read_bytes()))
    return {}
