"""The folder of a training run: its history, and all that the same command needs after a kill."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from markupsafe import Markup
from safetensors import SafetensorError, safe_open

from ...models.base.errors import SettingsError
from ...models.bundle.bundle import MANIFEST
from ...models.io.files import check_writable, write_file
from ...models.networks import CHECKPOINT_FILE, DESCRIPTION_FILE
from ...models.networks.recipe import GRAPH_FILE, WEIGHTS_FILE
from ...models.networks.weights import serialise_tensors
from ..base.charts import Axis, Series, Style, chart, linear_axis, log_axis
from .loop import Epoch, Trainer

_HISTORY_FILE = "history.jsonl"
_PLOT_FILE = "history.svg"
_LOCK_FILE = ".lock"
_FORMAT_VERSION = 1
# The description comes first: without it, a folder that is half cleared does not load.
_NETWORK_FILES = (DESCRIPTION_FILE, WEIGHTS_FILE, GRAPH_FILE)
_REMEDY = "Give another --out, or --restart to replace what is there."
_PANEL = (420, 260)
_MAIN, _OTHER = Style("#0072b2"), Style("#d55e00", "6 4")


@contextmanager
def lock_folder(folder: Path) -> Iterator[None]:
    """Hold `folder` for this run. A refused run leaves it as it was."""
    check_writable(folder / CHECKPOINT_FILE)
    is_new = not folder.exists()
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
        if not (folder / CHECKPOINT_FILE).exists():
            (folder / _LOCK_FILE).unlink(missing_ok=True)
        if is_new and not any(folder.iterdir()):
            folder.rmdir()


class RunFolder:
    def __init__(self, path: Path, epochs: int, *, restart: bool) -> None:
        self._path, self._restart = path, restart
        self._checkpoint = path / CHECKPOINT_FILE
        self._choices: dict[str, Any] = {}
        self._saved = self._read()
        self.history: list[Epoch] = self._saved["history"] if self._saved else []
        if (done := len(self.history)) > epochs:
            self._refuse_or_restart(f"{path} holds {done} epochs, which is more than --epochs.")

    def record(self, choices: dict[str, Any]) -> None:
        """Add to what makes this run the one it is, by the names that the user knows."""
        self._choices |= json.loads(json.dumps(choices))
        for name, value in self._choices.items():
            if self._saved and (earlier := self._saved["choices"].get(name)) != value:
                # Hashes and long lists would tell the user nothing.
                change = f" ({earlier}, not {value})" if len(f"{earlier}{value}") < 60 else ""
                self._refuse_or_restart(f"{self._path} holds a run that differs in {name}{change}.")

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
        lines = "".join(json.dumps(epoch) + "\n" for epoch in self.history)
        write_file(self._path / _HISTORY_FILE, lines.encode())
        write_file(self._path / _PLOT_FILE, _as_plot(self.history).encode())

    def _refuse_or_restart(self, cause: str) -> None:
        if not self._restart:
            raise SettingsError(f"{cause} {_REMEDY}")
        self._saved, self.history = None, []

    def _read(self) -> dict[str, Any] | None:
        is_finished = (self._path / DESCRIPTION_FILE).exists()
        # An unfinished run goes on even with --restart, which may be the command that began it.
        if is_finished and (self._restart or not self._checkpoint.exists()):
            cause = f"{self._path} holds a network, but no checkpoint to go on from."
            return self._refuse_or_restart(cause)
        if not self._checkpoint.exists():
            for name in (*_NETWORK_FILES, _HISTORY_FILE, _PLOT_FILE, MANIFEST):
                if (self._path / name).exists():
                    raise SettingsError(
                        f"{self._path} holds {name}, and is not a training run. Give another --out."
                    )
            return None
        try:
            with safe_open(self._checkpoint, "pt") as file:
                saved = json.loads((file.metadata() or {})["run"])
        except (SafetensorError, KeyError, ValueError):
            saved = {}
        if saved.get("format_version") == _FORMAT_VERSION:
            return saved
        return self._refuse_or_restart(f"{self._checkpoint} is damaged or from a newer release.")


def _as_plot(history: Sequence[Epoch]) -> str:
    """An SVG file, with two rows of three panels."""
    eces = {"val_ece": "validation"}
    if any(epoch["tau"] != 1 for epoch in history):
        eces = {"val_ece": "validation, cooled", "val_ece_before_cooling": "before Cooling"}
    panels = [
        _panel(history, "accuracy", {"val_accuracy": "validation", "train_accuracy": "training"}),
        _panel(history, "NLL", {"val_nll": "validation", "train_loss": "training"}),
        _panel(history, "ECE", eces),
        _panel(history, "gradient norm", {"grad_norm": "mean over the steps"}, logarithmic=True),
        _panel(history, "tau", {"tau": "Cooling's factor on the logits"}),
        # Its long numbers leave no room for a title.
        _panel(history, "", {"learning_rate": "learning rate at the epoch's end"}),
    ]
    (width, height), gap = _PANEL, 8
    place = Markup('<svg x="{}" y="{}" width="{}" height="{}">{}</svg>')
    placed = Markup().join(
        place.format(at % 3 * width, gap + at // 3 * (height + gap), width, height, panel)
        for at, panel in enumerate(panels)
    )
    return Markup(
        '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {} {}" font-family="sans-serif" '
        'font-size="12" fill="#39424e"><rect width="100%" height="100%" fill="#fff"/>{}</svg>\n'
    ).format(3 * width, gap + 2 * (height + gap), placed)


def _panel(
    history: Sequence[Epoch], title: str, names: dict[str, str], logarithmic: bool = False
) -> Markup:
    dots = [2.5] * len(history) if len(history) <= 30 else None
    series = [
        Series(name, style, [(epoch["epoch"], epoch[key]) for epoch in history], dots)
        for (key, name), style in zip(names.items(), (_MAIN, _OTHER), strict=False)
    ]
    values = [value for each in series for _, value in each.points]
    y = (log_axis if logarithmic and min(values) > 0 else linear_axis)(title, values)
    last = max(len(history), 2)
    ticks = [x for x in linear_axis("", [1, last]).ticks if x % 1 == 0 and 1 <= x <= last]
    return chart(title, Axis("epoch", 1, last, ticks), y, series, _PANEL)
