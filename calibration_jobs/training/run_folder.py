"""The folder of a training run, from which the same command goes on after a kill."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open

from ...models.base.errors import SettingsError
from ...models.bundle.bundle import MANIFEST
from ...models.io.files import write_file
from ...models.networks import CHECKPOINT_FILE, DESCRIPTION_FILE
from ...models.networks.weights import GRAPH_FILE, WEIGHTS_FILE, serialise_tensors
from .loop import Epoch, Trainer, as_lines, as_plot

HISTORY_FILE = "history.jsonl"
PLOT_FILE = "history.svg"
_LOCK_FILE = ".lock"
_FORMAT_VERSION = 1
# The description comes first: without it, a folder that is half cleared does not load.
_NETWORK_FILES = (DESCRIPTION_FILE, WEIGHTS_FILE, GRAPH_FILE)
_REMEDY = "Give another --out, or --restart to replace what is there."


@contextmanager
def lock_folder(folder: Path) -> Iterator[None]:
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
    def __init__(self, path: Path, *, restart: bool) -> None:
        self._path, self._restart = path, restart
        self._checkpoint = path / CHECKPOINT_FILE
        self._choices: dict[str, Any] = {}
        self._refuse_other_contents()
        self._saved = self._read()
        self.history: list[Epoch] = self._saved["history"] if self._saved else []

    def record(self, choices: dict[str, Any]) -> None:
        """Add to what makes this run the one it is, by the names that the user knows."""
        self._choices |= json.loads(json.dumps(choices))
        for name, value in self._choices.items():
            if self._saved and (earlier := self._saved["choices"].get(name)) != value:
                # Hashes and long lists would tell the user nothing.
                change = f" ({earlier}, not {value})" if len(f"{earlier}{value}") < 60 else ""
                self._refuse_or_restart(f"{self._path} holds a run that differs in {name}{change}.")

    def allow_at_most(self, epochs: int) -> None:
        if len(self.history) > epochs:
            done = len(self.history)
            self._refuse_or_restart(
                f"{self._path} holds {done} epochs, which is more than --epochs."
            )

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

    def _refuse_or_restart(self, cause: str) -> None:
        if not self._restart:
            raise SettingsError(f"{cause} {_REMEDY}")
        self._saved, self.history = None, []

    def _refuse_other_contents(self) -> None:
        if self._checkpoint.exists() or (self._path / DESCRIPTION_FILE).exists():
            return
        for name in (*_NETWORK_FILES, HISTORY_FILE, PLOT_FILE, MANIFEST):
            if (self._path / name).exists():
                raise SettingsError(
                    f"{self._path} holds {name}, and is not a training run. Give another --out."
                )

    def _read(self) -> dict[str, Any] | None:
        is_finished = (self._path / DESCRIPTION_FILE).exists()
        # An unfinished run goes on even with --restart, which may be the command that began it.
        if is_finished and (self._restart or not self._checkpoint.exists()):
            return self._refuse_or_restart(
                f"{self._path} holds a network, but no checkpoint to go on from."
            )
        if not self._checkpoint.exists():
            return None
        try:
            with safe_open(self._checkpoint, "pt") as file:
                saved = json.loads((file.metadata() or {})["run"])
        except (SafetensorError, KeyError, ValueError):
            saved = {}
        if saved.get("format_version") != _FORMAT_VERSION:
            return self._refuse_or_restart(
                f"{self._checkpoint} is damaged or from a newer release."
            )
        return saved
