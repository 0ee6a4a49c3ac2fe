"""Finding the files that a table names, also when it was written on Windows."""

import re
import unicodedata
from pathlib import Path
from typing import Protocol

from .files import file_status

_WINDOWS_ROOT = re.compile(r"[A-Za-z]:/|//")


class PathResolver(Protocol):
    def literal(self, written: str) -> str: ...

    def find(self, written: str) -> str | None: ...


class LocalPathResolver:
    """Turns the paths in a table into paths on this machine."""

    def __init__(self, folder: Path) -> None:
        self._folder = str(folder.resolve())
        self._listings: dict[Path, dict[str, list[str]]] = {}
        # The part of the Windows paths that stands for the table's folder, once it is known.
        self._windows_prefix: str | None = None

    def literal(self, written: str) -> str:
        """The path as it is written, whether or not a file is there."""
        return written if Path(written).is_absolute() else f"{self._folder}/{written}"

    def find(self, written: str) -> str | None:
        file = written if written.startswith("/") else f"{self._folder}/{written}"
        if file_status(file):
            return file
        slashed = written.replace("\\", "/")
        if _WINDOWS_ROOT.match(slashed):
            return written if file_status(written) else self._find_moved(slashed)
        return self._find_in_any_case(slashed)

    def _find_moved(self, path: str) -> str | None:
        """C:/data/cats/1.jpg, after its data folder was copied here along with the table."""
        if self._windows_prefix is not None:
            # One prefix for all rows, or a missing cats/1.jpg could turn into another 1.jpg.
            inside = path.lower().startswith(self._windows_prefix.lower())
            return self._find_in_any_case(path[len(self._windows_prefix) :]) if inside else None
        for slash in re.finditer("/+", path):
            if file := self._find_in_any_case(path[slash.end() :]):
                self._windows_prefix = path[: slash.end()]
                return file
        return None

    def _find_in_any_case(self, path: str) -> str | None:
        """Windows and macOS ignore letter case, and macOS stores accents as separate marks."""
        if file_status(file := self.literal(path)):
            return file
        found = Path("/" if path.startswith("/") else self._folder)
        for part in filter(None, path.split("/")):
            matches = self._listing(found).get(_caseless(part), [])
            found /= matches[0] if len(matches) == 1 else part
        return str(found) if file_status(str(found)) else None

    def _listing(self, folder: Path) -> dict[str, list[str]]:
        if folder not in self._listings:
            listing: dict[str, list[str]] = {}
            try:
                for entry in folder.iterdir():
                    listing.setdefault(_caseless(entry.name), []).append(entry.name)
            except (OSError, ValueError):
                pass
            self._listings[folder] = listing
        return self._listings[folder]


def _caseless(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
