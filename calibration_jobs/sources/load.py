"""Load SOURCE with the reader for its kind. Each is imported late: torch and onnx load slowly."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...models.base.errors import ModelError, SettingsError, require
from ...models.io.files import expanded
from ...models.networks import ARCHITECTURES, CHECKPOINT_FILE, DESCRIPTION_FILE
from .class_names import configured_classes
from .network import (
    EXPORTED_PROGRAM,
    FORMS,
    LIBRARIES,
    Network,
    model_name,
    probably_meant,
    resolve_preprocessing,
)

if TYPE_CHECKING:
    from torch import nn

    from .torch_source import TorchSource

_CHECKPOINT_SUFFIXES = (".pt", ".pth", ".th", ".ckpt", ".bin", ".safetensors", ".tar", ".pkl")
_FACTORY = re.compile(r"(.+\.py|[\w.]+):[\w.]+")


def load_network(
    source: "str | nn.Module",
    *,
    weights: Path | None = None,
    preprocessing: dict[str, Any] | None = None,
    class_count: int | None = None,
    at_least: int | None = None,
) -> Network:
    """Read `source`. The settings in `preprocessing` overrule those that it declares.

    `class_count`, or else its lower bound `at_least`, tells the logits from other outputs.
    """
    from .onnx_file import load_onnx

    settings = preprocessing or {}
    kind, name = _classify(source, weights)
    if kind == "onnx":
        return load_onnx(Path(name), settings)
    require("torch", extra="torch", purpose=f"The model {source}" if name else "A module")
    from ...models.networks.recipe import GRAPH_FILE, read_description
    from .architectures import described_by_folder, saved_classes
    from .convert import convert
    from .factory import open_module

    if kind == "folder" and (saved := read_description(Path(name))).architecture is None:
        title = Path(name).resolve().name
        chosen, notes = resolve_preprocessing(title, saved.preprocessing, settings)
        network = load_onnx(Path(name, GRAPH_FILE), chosen.model_dump())
        network = replace(network, name=model_name(title), notes=tuple(notes))
        return network.with_classes(saved_classes(saved), title)
    opening = open_torch_source(source, weights) if isinstance(source, str) else open_module(source)
    with opening as opened:
        classes = described_by_folder(opened).classes
        if kind in ("factory", "module"):
            configured = configured_classes(opened.module, opened.title)
            classes = classes or configured
        return convert(replace(opened, classes=classes), settings, class_count, at_least)


def as_source(model: Any) -> "str | nn.Module":
    """The `model` argument of a Python function, as `load_network` takes it."""
    if isinstance(model, str | os.PathLike):
        return os.fspath(model)
    torch = sys.modules.get("torch")  # Whoever holds a module has imported it.
    if torch is None or not isinstance(model, torch.nn.Module):
        raise SettingsError(
            f"fit() got model={type(model).__name__}(…). Give a torch.nn.Module, a path, or a "
            "name such as timm:resnet18."
        )
    return model


@contextmanager
def open_torch_source(source: str, weights: Path | None) -> Iterator["TorchSource"]:
    """The source's own torch module. It may need the user's code until the block ends."""
    from . import architectures, factory

    kind, name = _classify(source, weights)
    weights = weights and expanded(weights)
    if kind == "onnx":
        raise ModelError(f"{source} is an ONNX file, and cannot be trained. Name a torch network.")
    if kind == "factory":
        with factory.open_factory(name, weights) as opened:
            yield opened
    else:
        yield architectures.OPENERS[kind](name, weights)


def _classify(source: "str | nn.Module", weights: Path | None) -> tuple[str, str]:
    """The kind of source, and its name or path. It refuses weights that cannot go with it."""
    kind, name = _kind_of(source) if isinstance(source, str) else ("module", "")
    if weights is not None:
        if kind in ("onnx", "checkpoint", "folder", "module"):
            raise SettingsError(f"{name or 'A module'} holds its own weights. Leave out --weights.")
        if not (weights := expanded(weights)).is_file():
            raise ModelError(f"There is no file {weights}. Pass a checkpoint file to --weights.")
    if (file := weights or Path(name)).suffix.lower() == ".pt2":
        raise ModelError(f"{file.name} is {EXPORTED_PROGRAM}")
    return kind, name


def _kind_of(source: str) -> tuple[str, str]:
    prefix, _, name = source.partition(":")
    path = expanded(source)
    if prefix in LIBRARIES and name:
        return prefix, name
    if (path / DESCRIPTION_FILE).is_file():
        return "folder", str(path)
    if source in ARCHITECTURES:
        return "builtin", source
    if source and path.is_dir():
        raise ModelError(f"{source} is a folder, but not a trained network's. {_folder_hint(path)}")
    if path.suffix.lower() == ".py":
        raise ModelError(f"Name the function that builds the network: --model {path}:FUNCTION")
    if path.is_file():
        return "checkpoint" if path.suffix.lower() in _CHECKPOINT_SUFFIXES else "onnx", str(path)
    if _FACTORY.fullmatch(source):
        return "factory", source
    raise ModelError(f"There is no model or file {source!r}. {probably_meant(source)}")


def _folder_hint(folder: Path) -> str:
    if (folder / "manifest.json").is_file():
        return "It looks like a fitted bundle: pass the model that it was fitted on."
    if (folder / CHECKPOINT_FILE).is_file():
        return "Its training has not finished: run the same train command again."
    if graphs := sorted(folder.glob("*.onnx")):
        return f"Did you mean {graphs[0]}?"
    if (folder / "config.json").is_file():
        return f"Did you mean hf:{folder}?"
    return FORMS
