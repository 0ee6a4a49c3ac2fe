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
from .class_names import configured_classes
from .network import Network, exported_program, similar_sources

if TYPE_CHECKING:
    from torch import nn

    from .torch_source import TorchSource

LIBRARIES = ("timm", "torchvision", "hf")
CHECKPOINT_SUFFIXES = (".pt", ".pth", ".th", ".ckpt", ".bin", ".safetensors", ".tar", ".pkl")
FOREIGN_SUFFIXES = (".h5", ".keras", ".pb", ".tflite", ".engine", ".plan", ".mlmodel")
FACTORY = re.compile(r"(.+\.py|[\w.]+):[\w.]+")
FORMS = (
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
    settings = preprocessing or {}
    if not isinstance(source, str):
        from .convert import convert
        from .factory import open_module

        if weights is not None:
            raise SettingsError("A module holds its own weights. Leave out weights=.")
        with open_module(source) as opened:
            named = replace(opened, classes=configured_classes(opened.module, opened.title))
            return convert(named, settings, class_count, at_least)
    kind, name = _classify(source)
    weights = _checked_weights(source, kind, weights)
    if kind == "onnx":
        from .onnx_file import load_onnx

        return load_onnx(Path(name), settings)

    require("torch", extra="torch", purpose=f"The model {source}")
    from .convert import convert
    from .trained import described_by_folder, load_trained

    if kind == "folder":
        return load_trained(Path(name), settings)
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
    from . import architectures, factory, huggingface, trained

    kind, name = _classify(source)
    weights = _checked_weights(source, kind, weights)
    if kind == "onnx":
        raise ModelError(f"{source} is an ONNX file, and cannot be trained. Name a torch network.")
    if kind == "factory":
        with factory.open_factory(name, weights) as opened:
            yield opened
    elif kind == "checkpoint":
        yield architectures.open_checkpoint(Path(name))
    elif kind == "folder":
        yield trained.open_trained(Path(name))
    elif kind == "builtin":
        yield architectures.open_builtin(name, weights)
    elif kind == "timm":
        yield architectures.open_timm(name, weights)
    elif kind == "torchvision":
        yield architectures.open_torchvision(name, weights)
    else:
        yield huggingface.open_huggingface(name, weights)


def _checked_weights(source: str, kind: str, weights: Path | None) -> Path | None:
    if weights is None:
        return None
    weights = Path(weights).expanduser()
    if kind in ("onnx", "checkpoint", "folder"):
        raise SettingsError(f"{source} holds its own weights. Leave out --weights.")
    if not weights.is_file():
        raise ModelError(f"There is no file {weights}. Pass a checkpoint file to --weights.")
    if weights.suffix.lower() == ".pt2":
        raise ModelError(exported_program(f"{weights.name} is"))
    return weights


def _classify(source: str) -> tuple[str, str]:
    """The kind of source, and its name or path."""
    prefix, _, name = source.partition(":")
    if prefix in LIBRARIES and name:
        return prefix, name
    path = Path(source).expanduser()
    if (path / DESCRIPTION_FILE).is_file():
        return "folder", str(path)
    if source in ARCHITECTURES:
        return "builtin", source
    if source and path.is_dir():
        raise ModelError(f"{source} is a folder, but not a trained network's. {_folder_hint(path)}")
    if path.is_file():
        return _file_kind(path), str(path)
    if FACTORY.fullmatch(source):
        return "factory", source
    raise ModelError(f"There is no model or file {source!r}.{similar_sources(source)} {FORMS}")


def _file_kind(path: Path) -> str:
    suffix = path.suffix.lower()
    if suffix == ".py":
        raise ModelError(f"Name the function that builds the network: --model {path}:FUNCTION")
    if suffix == ".pt2":
        raise ModelError(exported_program(f"{path.name} is"))
    if suffix in FOREIGN_SUFFIXES:
        raise ModelError(f"{suffix} files cannot be read. Export {path.name} to ONNX first.")
    return "checkpoint" if suffix in CHECKPOINT_SUFFIXES else "onnx"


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
