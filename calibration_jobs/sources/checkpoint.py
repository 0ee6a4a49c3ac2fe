"""Reading checkpoints as training scripts save them, without running any code in them."""

import argparse
import pickle
import re
import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from ...models.base.errors import ModelError
from ...models.networks.weights import Weights, load_weights
from ..data.class_lists import ClassList
from .class_names import checkpoint_classes
from .network import first_bytes
from .torch_source import TorchSource, summary

# Where training scripts put the weights, most usual first.
_WRAPPERS = ("state_dict", "model_state_dict", "model", "model_state", "net", "network", "module")
# Plain values that are often saved beside the weights: arguments, and a NumPy best accuracy.
_NUMPY_SCALAR: Any = np.float64(0).__reduce__()[0]
_PLAIN_VALUES: list[Any] = [
    argparse.Namespace,
    _NUMPY_SCALAR,
    (_NUMPY_SCALAR, "numpy.core.multiarray.scalar"),  # its name in NumPy 1
    np.dtype,
    *(type(np.dtype(name)) for name in ("float32", "float64", "int32", "int64")),
]
# DataParallel and torch.compile, which may wrap the network or any part of it.
_WRAPPER_MODULES = re.compile(r"(?<![^.])(module|_orig_mod)\.")
_OLD_DENSENET_LAYER = re.compile(r"(denselayer\d+\.(?:norm|conv))\.([12])\.")
_EMA_NAME = re.compile(r"(?<![a-z])(ema|swa|averaged)(?![a-z])", re.IGNORECASE)


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    weights: Weights  # on the CPU
    classes: ClassList | None
    notes: tuple[str, ...]  # if it holds more than one set of weights

    def loaded_into(self, source: TorchSource) -> TorchSource:
        """The source with these weights and class names, and a note for each assumption."""
        expected = source.module.state_dict().keys()
        weights, averages = _without_ema(self.weights, expected)
        try:
            assumptions = load_weights(source.module, _align_keys(weights, expected))
        except ModelError as error:
            raise ModelError(f"{self.path.name}: {error}") from error
        notes = (*source.notes, *self.notes, *_ema_notes(averages), *assumptions)
        return replace(source, checkpoint=self.path, classes=self.classes, notes=notes)


def read_checkpoint(path: Path) -> Checkpoint:
    content, record = _read(path)
    found = _find_weights(content)
    if not found:
        raise ModelError(
            f"{path.name} holds no state dict. Save one: torch.save(network.state_dict(), FILE)"
        )
    chosen = next((place for place in _WRAPPERS if place in found), next(iter(found)))
    others = [place for place in found if place != chosen]
    if others and chosen not in _WRAPPERS:
        raise ModelError(
            f"{path.name} holds several sets of weights ({', '.join(found)}). "
            "Save the deployed one in a file of its own."
        )
    weights = dict(found[chosen])
    if broken := [key for key, tensor in weights.items() if tensor.isnan().any()]:
        raise ModelError(f"{path.name} has NaN in {broken[0]}. Use an earlier checkpoint.")
    choice = f"The weights are those under {chosen!r} in {path.name}, not {', '.join(others)}."
    notes = [choice] if others else []
    # A moving average (EMA) of the weights may also be saved as a bare list.
    parts = [str(key) for key, value in content.items() if chosen and _holds_weights(value)]
    if not _is_ema(chosen):
        notes += _ema_notes([*filter(_is_ema, others)] or [*filter(_is_ema, parts)])
    return Checkpoint(path, weights, checkpoint_classes(record), tuple(notes))


def require_safe_torch() -> None:
    release = tuple(int(number) for number in re.findall(r"\d+", torch.__version__)[:2])
    if release < (2, 10):
        raise ModelError(
            f"With torch {torch.__version__}, a checkpoint can run code as it loads. "
            'Run pip install "torch>=2.10", or use a .safetensors file.'
        )


def _read(path: Path) -> tuple[Any, Any]:
    """What holds the tensors, and what holds the rest."""
    is_safetensors = first_bytes(path)[8:9] == b"{"
    if not is_safetensors:
        require_safe_torch()
    try:
        if is_safetensors:
            with safetensors.safe_open(path, "pt") as opened:
                return safetensors.torch.load(path.read_bytes()), opened.metadata()
        with (
            warnings.catch_warnings(action="ignore"),
            torch.serialization.safe_globals(_PLAIN_VALUES),
        ):
            content = torch.load(path, map_location="cpu", weights_only=True)
            return content, content
    except Exception as error:  # a damaged pickle can raise anything
        raise ModelError(_why_unreadable(path, error)) from error


def _why_unreadable(path: Path, error: Exception) -> str:
    remedy = "Where you trust it, load it and save only torch.save(network.state_dict(), FILE)"
    if "TorchScript" in str(error):
        return (
            f"{path.name} is a TorchScript program, which is code. If you trust it, return "
            "torch.jit.load(FILE) from a function of your own and pass --model file.py:factory."
        )
    if isinstance(error, pickle.UnpicklingError) and (
        culprit := re.search(r"GLOBAL ([\w.]+)", str(error))
    ):
        return f"{path.name} holds a Python object ({culprit[1]}) that could run code. {remedy}."
    cause = "" if isinstance(error, pickle.UnpicklingError) else f" ({summary(error)})"
    return f"{path.name} is not a whole torch or safetensors checkpoint{cause}. Copy it again."


def _find_weights(content: Any, place: str = "") -> dict[str, Mapping[str, torch.Tensor]]:
    """Every state dict in `content`, by the keys that lead to it."""
    if not isinstance(content, Mapping) or not content:
        return {}
    if all(isinstance(key, str) and torch.is_tensor(value) for key, value in content.items()):
        return {place: content}
    found = {}
    for key, value in content.items():
        if isinstance(key, str) and not key.lower().startswith("optim"):
            found |= _find_weights(value, f"{place}/{key}" if place else key)
    return found


def _align_keys(weights: Weights, expected: Collection[str]) -> Weights:
    """`weights` under the names in `expected`, as far as they differ only by wrappers."""

    def plain(key: str) -> str:
        return _OLD_DENSENET_LAYER.sub(r"\1\2.", _WRAPPER_MODULES.sub("", key))

    names = {plain(key): key for key in expected}
    keys = [plain(key) for key in weights]
    # A training harness keeps the network in an attribute: "model.", "net.", "backbone.".
    prefixes = {"".join(f"{part}." for part in key.split(".")[:n]) for key in keys for n in (1, 2)}
    prefix = max(
        ["", *sorted(prefixes)],
        key=lambda prefix: len(names.keys() & {key.removeprefix(prefix) for key in keys}),
    )
    bare = [key.removeprefix(prefix) for key in keys]
    aligned = dict(zip((names.get(key, key) for key in bare), weights.values(), strict=True))
    # Two tensors under one name would hide one of them from the check for unexpected keys.
    return aligned if len(aligned) == len(weights) else weights


def _is_ema(name: str) -> bool:
    return bool(_EMA_NAME.search(name))


def _holds_weights(value: Any) -> bool:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return any(map(_holds_weights, value))
    return torch.is_tensor(value) and value.ndim > 1


def _without_ema(weights: Weights, expected: Collection[str]) -> tuple[Weights, list[str]]:
    """A harness may keep both networks in one state dict. Also gives the prefixes left out."""
    own = {part for key in expected for part in key.split(".")}
    prefixes = {key: key.partition(".")[0] for key in weights}
    averages = {prefix for prefix in prefixes.values() if _is_ema(prefix)} - own
    raw = {key: tensor for key, tensor in weights.items() if prefixes[key] not in averages}
    # An AveragedModel that is saved alone has only its counter there.
    named = {prefixes[key] for key in weights.keys() - raw.keys() if weights[key].ndim > 1}
    return (raw, sorted(named)) if raw else (weights, [])


def _ema_notes(places: Collection[str]) -> list[str]:
    note = (
        f"The raw weights are used, not their moving average (EMA) in {', '.join(places)}. "
        "If you deploy the average, save it in a file of its own."
    )
    return [note] if places else []
