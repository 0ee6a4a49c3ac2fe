"""The folder where one server keeps what must outlive its process.

Results on disk, which may be older than some of their fields.
"""

import asyncio
import itertools
import json
import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ...models.base.errors import LaplaceServeError
from .settings import Settings

logger = logging.getLogger(__name__)

_LAST_SERVER = "server.json"
_STOPPING = "stopping"
LOCK = "lock"


class StateError(LaplaceServeError):
    code = "state_unavailable"


class _StillStoppingError(StateError):
    def __init__(self, folder: Path) -> None:
        super().__init__(
            f"The server that has the state folder {folder} is still stopping. "
            "Retry in a moment: this one then takes its jobs over."
        )
        self.folder = folder


def find_state_folder(settings: Settings) -> Path | None:
    """For state that needs no lock, so that it can be read while the last server still stops."""
    if settings.state_dir is not None:
        return settings.state_dir.expanduser().absolute()
    try:
        with claimed_state_folder(settings) as folder:
            return folder
    except _StillStoppingError as error:
        return error.folder
    except StateError as error:
        logger.warning("A restart will make the guard forget its doubts. %s", error)
        return None


@contextmanager
def claimed_state_folder(settings: Settings) -> Iterator[Path]:
    """A folder that is locked against other servers until the block, or the process, ends."""
    with ExitStack() as held:
        try:
            folder = _claim(settings, held)
        except (OSError, RuntimeError) as error:  # The latter: there is no home folder.
            raise StateError(
                f"The state folder cannot be written ({error}). "
                "Start the server with --state-dir set to a writable folder."
            ) from None
        yield folder


async def keep_state_folder(settings: Settings) -> None:
    """Keep other servers out of the default folder until cancelled, where no job store does."""
    while True:
        with suppress(StateError), claimed_state_folder(settings):
            await asyncio.Future()
        await asyncio.sleep(1)  # The last server is still stopping.


def announce_release(folder: Path) -> None:
    """Tell a successor to wait for this folder, and not to take another."""
    with suppress(OSError):
        (folder / _STOPPING).touch()


class HeldFiles:
    """Files that are kept open and never shrink, which someone may delete or empty meanwhile."""

    def __init__(self, *paths: Path) -> None:
        self._found = {path: path.stat() for path in paths}

    def are_in_place(self) -> bool:
        try:
            pairs = [(path.stat(), old) for path, old in self._found.items()]
        except OSError:
            return False
        return all(os.path.samestat(now, old) and now.st_size >= old.st_size for now, old in pairs)


def _claim(settings: Settings, held: ExitStack) -> Path:
    if settings.state_dir is not None:
        folder = settings.state_dir.expanduser().absolute()
        if not _lock(folder, held):
            raise StateError(
                f"Another server is using the state folder {folder}. "
                "Stop it, or give each server a --state-dir of its own."
            )
        return folder
    server = {"host": settings.host, "port": settings.port}
    server["bundle"] = str(settings.bundle.absolute())
    folder = _first_free(server, held)
    if _last_server(folder) != server:
        (folder / _LAST_SERVER).write_text(json.dumps(server))
    return folder


def _first_free(server: dict[str, object], held: ExitStack) -> Path:
    passed_over, candidates = [], _candidates(server)
    while not _lock(folder := next(candidates), held):
        if (folder / _STOPPING).exists():
            raise _StillStoppingError(folder)
        passed_over.append(folder)
    if passed_over and _last_server(folder) != server:
        logger.warning(
            "Another server is using %s, so its jobs are not visible here. "
            "To take them over once it has stopped, give that folder as --state-dir.",
            passed_over[0],
        )
    return folder


def _candidates(server: dict[str, object]) -> Iterator[Path]:
    """The folders that this server may have had before a restart, best first, then new ones."""
    base = Path(os.environ.get("XDG_STATE_HOME", ""))
    root = (base if base.is_absolute() else Path.home() / ".local/state") / "laplace-serve"

    def likeness(folder: Path) -> tuple[bool, ...]:
        last = _last_server(folder)
        same_port = server["port"] != 0 and last.get("port") == server["port"]
        same_address = same_port and last.get("host") == server["host"]
        return same_port, same_address, last.get("bundle") == server["bundle"]

    known = [folder for folder in sorted(root.glob("server-*")) if any(likeness(folder))]
    yield from sorted(known, key=likeness, reverse=True)
    for number in itertools.count(1):
        if not (root / f"server-{number}" / _LAST_SERVER).exists():
            yield root / f"server-{number}"


def _last_server(folder: Path) -> dict[str, object]:
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads((folder / _LAST_SERVER).read_bytes()))
    return {}


def _lock(folder: Path, held: ExitStack) -> bool:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    try:
        held.enter_context(FileLock(folder / LOCK, timeout=0, thread_local=False))
    except Timeout:
        return False
    (folder / _STOPPING).unlink(missing_ok=True)
    return True


def with_missing_fields(result: Any) -> Any:
    """With what follows from the stored fields. The first had no decision and no reasons."""
    if not isinstance(result, dict) or "ood" not in result or "review_reason" in result:
        return result
    decision = result.get("decision")
    reason = "flagged" if result["ood"] else "low_confidence"
    return result | {
        "decision": decision,
        "ood_reasons": result.get("ood_reasons", ["unfamiliar_content"] * bool(result["ood"])),
        "review_reason": reason if decision == "review" else None,
    }
