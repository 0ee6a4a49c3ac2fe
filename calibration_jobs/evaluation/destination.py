"""Two files in a folder that may hold others."""

import os
import secrets
from collections.abc import Mapping
from pathlib import Path

from ...models.base.errors import SettingsError

METRICS = "metrics.json"
REPORT = "report.html"
# Stands near the start of both files, and tells them from a user's own of the same name.
GENERATOR = "laplace-serve evaluate"


def check_destination(folder: Path) -> None:
    nearest = next(p for p in (folder, *folder.absolute().parents) if os.path.lexists(p))
    if not nearest.is_dir():
        raise SettingsError(f"--out must be a folder, and {nearest} is not. Give another name.")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise SettingsError(f"Cannot write {folder}: {nearest} is read-only. Give another --out.")
    for path in (folder / METRICS, folder / REPORT):
        if os.path.lexists(path) and not _is_ours(path):
            raise SettingsError(
                f"{path} was not written by evaluate, and would be lost. "
                "Move it, or give another --out."
            )


def write_files(folder: Path, texts: Mapping[str, str]) -> None:
    """Both are written in full before either replaces an older one."""
    partials = {name: folder / f".{secrets.token_hex(6)}.partial" for name in texts}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        try:
            for name, text in texts.items():
                partials[name].write_bytes(text.encode("utf-8", "backslashreplace"))
            for name, partial in partials.items():
                partial.replace(folder / name)
        finally:
            for partial in partials.values():
                partial.unlink(missing_ok=True)
    except OSError as error:
        raise SettingsError(
            f"Cannot write to {folder}: {error.strerror}. Free some space or give another --out."
        ) from None


def _is_ours(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return f'"{GENERATOR}"'.encode() in file.read(300)
