"""A local copy of a repository or a model's folder that is in an object store.

It has every manifest, `active` file and candidate.json, but a bundle's large files only once they
are asked for. So all that reads folders reads a store too.
"""

import re
import tempfile
import threading
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path, PurePath, PurePosixPath
from posixpath import basename, dirname

from ..io.stores import Store, StoredObject, StoreError
from .bundle import FILES, MANIFEST
from .repository import CANDIDATE, FOLDER_PREFIX, SPELLINGS

_LARGE = FILES - {MANIFEST}
_CHOICES = {CANDIDATE, *SPELLINGS}
_DEEPEST = len(("NAME", "VERSION", MANIFEST))
_LONGEST_NAME = 255


class Mirror:
    """`refresh` and `fill` may run in two threads at once."""

    def __init__(self, url: str, scratch: Path) -> None:
        """`scratch` is an empty folder, which the caller removes."""
        self.url, self._store, self._scratch = url, Store(url), scratch
        scheme, place = url.split("://", 1)
        self._scheme, self._buckets = f"{scheme}://", scratch / "buckets"
        self.root = self._buckets / place
        self._listed: dict[str, StoredObject] = {}
        self._placed: dict[str, tuple[int, int]] = {}  # for `push` to tell what has changed
        self._lock = threading.Lock()  # Never held during a request.

    def named(self, text: str) -> str:
        """With URLs in place of the copy's paths."""
        return re.sub(rf"{re.escape(str(self._buckets))}[/\\]?", self._scheme, text)

    def refresh(self) -> None:
        """All or nothing: a new bundle must not show before the `active` that holds it back."""
        listed = {key: each for key, each in self._store.objects().items() if _belongs(key)}
        if not any(basename(key) == MANIFEST for key in listed):
            raise StoreError(
                f"{self.url} holds no bundle. Check the bucket and the folder's name, or write "
                "one there with `laplace-serve fit --out`."
            )
        stale = {key for key, each in self._listed.items() if listed.get(key) != each}
        small = [key for key in listed if basename(key) not in _LARGE]
        new = [key for key in small if key in stale or not (self.root / key).exists()]
        with tempfile.TemporaryDirectory(dir=self._scratch) as staging:
            files = {key: self._download(key, listed[key], staging) for key in new}
            with self._lock:
                for key in sorted(files, key=_writing_order, reverse=True):
                    self._place(files[key], key)
                self._remove(stale - files.keys())
                self._listed = listed
        for key in listed:  # Also what a killed `release` has left, for `withdraw` to find.
            if basename(folder := dirname(key)).startswith(FOLDER_PREFIX):
                (self.root / folder).mkdir(parents=True, exist_ok=True)
                self._placed[folder] = _identity(self.root / folder)

    def lacks(self, folder: Path) -> dict[str, StoredObject]:
        """The large files of this bundle that only the store has."""
        listed = self._listed
        return {
            key: listed[key]
            for key in self._large_keys(folder)
            if key in listed and not (self.root / key).exists()
        }

    def fill(self, folder: Path) -> None:
        for key, stored in self.lacks(folder).items():
            with tempfile.TemporaryDirectory(dir=self._scratch) as staging:
                file = self._download(key, stored, staging)
                with self._lock:
                    if self._listed.get(key) == stored:
                        self._place(file, key)

    def drop_large_files(self, folder: Path) -> None:
        with self._lock:
            self._remove(self._large_keys(folder))

    def push(self) -> None:
        """Makes the store like this copy, in an order that is safe to stop at any point."""
        here = {path.relative_to(self.root).as_posix() for path in self.root.rglob("*")}
        for key in sorted(filter(_belongs, here), key=_writing_order):
            file = self.root / key
            if file.is_file() and self._placed.get(key) != _identity(file):
                self._store.write(key, file.read_bytes())
        gone = self._placed.keys() - here
        for key in self._listed:  # Half a copy of a candidate, from a killed `promote`.
            above, slash, version = (folder := dirname(key)).rpartition("/")
            if f"{above}{slash}{FOLDER_PREFIX}{version}" in gone and folder not in here:
                self._store.delete(key)
        # With a folder go its large files, which may never have been here.
        keys = [key for key in self._listed if key in gone or dirname(key) in gone]
        for key in sorted(keys, key=_writing_order, reverse=True):
            self._store.delete(key)

    def _large_keys(self, folder: Path) -> list[str]:
        return [(folder / name).relative_to(self.root).as_posix() for name in sorted(_LARGE)]

    def _download(self, key: str, stored: StoredObject, staging: str) -> Path:
        with tempfile.NamedTemporaryFile(dir=staging, delete=False) as file:
            file.writelines(self._store.parts(key, stored.size))
        return Path(file.name)

    def _place(self, file: Path, key: str) -> None:
        (self.root / key).parent.mkdir(parents=True, exist_ok=True)
        self._placed[key] = _identity(file.replace(self.root / key))

    def _remove(self, keys: Iterable[str]) -> None:
        for key in keys:
            (self.root / key).unlink(missing_ok=True)
            self._placed.pop(key, None)
            for folder in PurePosixPath(key).parents[:-1]:
                with suppress(OSError):  # It is not empty.
                    (self.root / folder).rmdir()


def _belongs(key: str) -> bool:
    """Whether a repository has a use for it. A key is any text, and some would leave the copy."""
    *folders, name = key.split("/")
    return (
        len(folders) < _DEEPEST
        and (name in FILES or name.lower() in _CHOICES)
        and all(map(_is_folder_name, folders))
    )


def _is_folder_name(name: str) -> bool:
    return (
        name not in ("", ".", "..")
        and name.lower() not in FILES | _CHOICES  # In a store, one name can be file and folder.
        and len(name.encode(errors="replace")) <= _LONGEST_NAME
        and not re.search(r"[\\\x00-\x1f]", name)
        and not PurePath(name).drive
    )


def _writing_order(key: str) -> tuple[bool, bool, int]:
    """Large files, their manifest, then what points to it. `active` overrules `active.txt`."""
    name = basename(key)
    return name.lower() in _CHOICES, name == MANIFEST, len(name)


def _identity(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_ino, status.st_mtime_ns
