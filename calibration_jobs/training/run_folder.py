"""The folder of a training run, from which the same command goes on after a kill."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open

from ...models.errors import SettingsError
from ...models.io.folders import write_file
from ...models.networks import CHECKPOINT_FILE, DESCRIPTION_FILE
from ...models.networks.folder import GRAPH_FILE, WEIGHTS_FILE
from ...models.networks.weights import serialise_tensors
from .history import Epoch, as_lines, as_plot
from .loop import Trainer

HISTORY_FILE = "history.jsonl"
PLOT_FILE = "history.svg"
_LOCK_FILE = ".lock"
_FORMAT_VERSION = 1
# The description comes first: without it, a folder that is half cleared does not load.
_NETWORK_FILES = (DESCRIPTION_FILE, WEIGHTS_FILE, GRAPH_FILE)
_REMEDY = "To start anew, give another --out, or --restart to replace what is there."


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Hold `folder` for this run. One that a refused run made is removed again."""
    is_new = not folder.exists()
    if not is_new and not folder.is_dir():
        raise SettingsError(f"{folder} is a file, and train writes a folder. Give another --out.")
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / _LOCK_FILE)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise SettingsError(
            f"Another run is training into {folder}. Wait for it, or give another --out."
        ) from None
    try:
        yield
    finally:
        lock.release()
        if is_new and {entry.name for entry in folder.iterdir()} <= {_LOCK_FILE}:
            (folder / _LOCK_FILE).unlink(missing_ok=True)
            folder.rmdir()


class RunFolder:
    """`choices` is all that makes this run the one it is, by the name that the user knows."""

    def __init__(self, path: Path, choices: dict[str, Any], *, restart: bool) -> None:
        self._path = path
        self._choices = json.loads(json.dumps(choices))
        self._checkpoint = path / CHECKPOINT_FILE
        self._saved = None if restart else self._read()
        self.history: list[Epoch] = self._saved["history"] if self._saved else []

    def restore(self, trainer: Trainer) -> None:
        if self._saved is None:
            return
        try:
            with safe_open(self._checkpoint, "pt") as file:
                tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
            trainer.restore(tensors, self._saved["cooling"])
        except (RuntimeError, ValueError, KeyError):
            raise SettingsError(f"{self._checkpoint} is of another network. {_REMEDY}") from None
        self._write_history()  # A kill may have come between the checkpoint and these files.

    def add(self, epoch: Epoch, trainer: Trainer) -> None:
        self.history.append(epoch)
        tensors, cooling = trainer.state()
        run = {
            "format_version": _FORMAT_VERSION,
            "choices": self._choices,
            "history": self.history,
            "cooling": cooling,
        }
        write_file(self._checkpoint, serialise_tensors(tensors, {"run": json.dumps(run)}))
        # Only now, so that a restart that fails at once has cost nothing.
        for name in _NETWORK_FILES:
            (self._path / name).unlink(missing_ok=True)
        self._write_history()

    def _write_history(self) -> None:
        write_file(self._path / HISTORY_FILE, as_lines(self.history).encode())
        write_file(self._path / PLOT_FILE, as_plot(self.history).encode())

    def _read(self) -> dict[str, Any] | None:
        if not self._checkpoint.exists():
            names = (*_NETWORK_FILES, HISTORY_FILE, PLOT_FILE)
            if taken := [name for name in names if (self._path / name).exists()]:
                raise SettingsError(
                    f"{self._path} holds {taken[0]}, but no checkpoint to go on from. {_REMEDY}"
                )
            return None
        try:
            with safe_open(self._checkpoint, "pt") as file:
                saved = json.loads((file.metadata() or {})["run"])
        except (SafetensorError, KeyError, ValueError):
            saved = {}
        if saved.get("format_version") != _FORMAT_VERSION:
            raise SettingsError(f"{self._checkpoint} is damaged or from a newer release. {_REMEDY}")
        for name, value in self._choices.items():
            if (earlier := saved["choices"].get(name)) != value:
                # Hashes and long lists would tell the user nothing.
                change = f" ({earlier}, not {value})" if len(f"{earlier}{value}") < 60 else ""
                raise SettingsError(
                    f"{self._path} holds a run that differs in {name}{change}. To go on with it, "
                    f"repeat its command. {_REMEDY}"
                )
        return saved
