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
from ...models.networks import ARCHITECTURES, CHECKPOINT_FILE, DESCRIPTION_FILE
from ..data.class_lists import ClassList
from .network import (
    Network,
    configured_classes,
    exported_program,
    model_name,
    resolve_preprocessing,
    similar_sources,
    usable_classes,
)

if TYPE_CHECKING:
    from torch import nn

    from .torch_source import TorchSource

_LIBRARIES = ("timm", "torchvision", "hf")
_CHECKPOINT_SUFFIXES = (".pt", ".pth", ".th", ".ckpt", ".bin", ".safetensors", ".tar", ".pkl")
_FOREIGN_SUFFIXES = (".h5", ".keras", ".pb", ".tflite", ".engine", ".plan", ".mlmodel")
_FACTORY = re.compile(r"(.+\.py|[\w.]+):[\w.]+")
_FORMS = (
    "A model is one of: timm:NAME, torchvision:NAME, hf:REPOSITORY, file.py:factory, a trained "
    f"network's folder, {', '.join(ARCHITECTURES)} or, to fit, model.onnx."
)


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
    kind, name = _classify(source, weights) if isinstance(source, str) else ("module", "")
    if kind == "onnx":
        return load_onnx(Path(name), settings)
    require("torch", extra="torch", purpose=f"The model {source}" if name else "A module")
    from ...models.networks.recipe import GRAPH_FILE, read_description
    from .architectures import described_by_folder
    from .convert import convert
    from .factory import open_module

    if not isinstance(source, str):
        if weights is not None:
            raise SettingsError("A module holds its own weights. Leave out weights=.")
        with open_module(source) as opened:
            named = replace(opened, classes=configured_classes(opened.module, opened.title))
            return convert(named, settings, class_count, at_least)
    if kind == "folder" and (saved := read_description(Path(name))).architecture is None:
        title = Path(name).resolve().name
        chosen, notes = resolve_preprocessing(title, saved.preprocessing, settings)
        network = load_onnx(Path(name, GRAPH_FILE), chosen.model_dump())
        listed = ClassList(saved.classes, saved.class_ids, saved.class_aliases)
        classes, note = usable_classes(title, listed, network.last_layer)
        return replace(network, classes=classes, name=model_name(title), notes=(*notes, note))
    with open_torch_source(source, weights) as opened:
        named = replace(opened, classes=described_by_folder(opened).classes)
        return convert(named, settings, class_count, at_least)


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
    weights = weights and Path(weights).expanduser()
    if kind == "onnx":
        raise ModelError(f"{source} is an ONNX file, and cannot be trained. Name a torch network.")
    if kind == "factory":
        with factory.open_factory(name, weights) as opened:
            yield opened
    elif kind == "checkpoint":
        yield architectures.open_checkpoint(Path(name))
    elif kind == "folder":
        yield architectures.open_trained(Path(name))
    elif kind == "builtin":
        yield architectures.open_builtin(name, weights)
    elif kind == "timm":
        yield architectures.open_timm(name, weights)
    elif kind == "torchvision":
        yield architectures.open_torchvision(name, weights)
    else:
        yield architectures.open_huggingface(name, weights)


def _classify(source: str, weights: Path | None) -> tuple[str, str]:
    """The kind of source, and its name or path. It refuses weights that cannot go with it."""
    prefix, _, name = source.partition(":")
    path = Path(source).expanduser()
    if prefix in _LIBRARIES and name:
        kind = prefix
    elif (path / DESCRIPTION_FILE).is_file():
        kind, name = "folder", str(path)
    elif source in ARCHITECTURES:
        kind, name = "builtin", source
    elif source and path.is_dir():
        raise ModelError(f"{source} is a folder, but not a trained network's. {_folder_hint(path)}")
    elif path.is_file():
        kind, name = _file_kind(path), str(path)
    elif _FACTORY.fullmatch(source):
        kind, name = "factory", source
    else:
        raise ModelError(f"There is no model or file {source!r}.{similar_sources(source)} {_FORMS}")
    if weights is not None:
        if kind in ("onnx", "checkpoint", "folder"):
            raise SettingsError(f"{source} holds its own weights. Leave out --weights.")
        if not (weights := Path(weights).expanduser()).is_file():
            raise ModelError(f"There is no file {weights}. Pass a checkpoint file to --weights.")
        if weights.suffix.lower() == ".pt2":
            raise ModelError(exported_program(f"{weights.name} is"))
    return kind, name


def _file_kind(path: Path) -> str:
    suffix = path.suffix.lower()
    if suffix == ".py":
        raise ModelError(f"Name the function that builds the network: --model {path}:FUNCTION")
    if suffix == ".pt2":
        raise ModelError(exported_program(f"{path.name} is"))
    if suffix in _FOREIGN_SUFFIXES:
        raise ModelError(f"{suffix} files cannot be read. Export {path.name} to ONNX first.")
    return "checkpoint" if suffix in _CHECKPOINT_SUFFIXES else "onnx"


def _folder_hint(folder: Path) -> str:
    if (folder / "manifest.json").is_file():
        return "It looks like a fitted bundle: pass the model that it was fitted on."
    if (folder / CHECKPOINT_FILE).is_file():
        return "Its training has not finished: run the same train command again."
    if graphs := sorted(folder.glob("*.onnx")):
        return f"Did you mean {graphs[0]}?"
    if (folder / "config.json").is_file():
        return f"Did you mean hf:{folder}?"
    return _FORMS
