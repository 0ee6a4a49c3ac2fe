"""The result of loading a source, and what all sources share: their preprocessing and messages."""

import difflib
import importlib
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from ...models.base.backbone import Backbone, LastLayer
from ...models.base.errors import ModelError, SettingsError
from ...models.images.preprocessing import Preprocessing, build_preprocessing
from ...models.io.files import file_kind
from ...models.networks import ARCHITECTURES
from ..data.class_lists import ClassList

LIBRARIES = ("timm", "torchvision", "hf")
FORMS = (
    "A model is one of: timm:NAME, torchvision:NAME, hf:REPOSITORY, file.py:factory, a trained "
    f"network's folder, {', '.join(ARCHITECTURES)} or, to fit, model.onnx."
)
EXPORTED_PROGRAM = (
    "an exported program (torch.export), whose mode and input sizes are fixed. "
    "Use the module that it was exported from. Or export it to ONNX and fit that file: "
    'pip install onnxscript, then torch.onnx.export(torch.export.load(FILE), f="model.onnx").'
)
_HOW_TO_NORMALISE = (
    "Mean and std apply to pixels scaled to 0–1: for ImageNet's, pass --mean 0.485,0.456,0.406 "
    "--std 0.229,0.224,0.225; for plain 0–1 pixels, --mean 0 --std 1; for 0–255 pixels, "
    "--mean 0 --std 0.00392156863 (that is 1/255)."
)


@dataclass(frozen=True)
class Network:
    backbone: Backbone
    last_layer: LastLayer
    preprocessing: Preprocessing
    name: str  # the default model name
    provenance: dict[str, str]  # file names but no folders: a bundle gets passed around
    notes: tuple[str, ...]  # where settings came from, and each assumption
    output_is_guessed: bool = False  # Another of its outputs could be the logits too.
    classes: ClassList | None = None

    def with_classes(self, classes: ClassList | None, title: str) -> Self:
        """With the source's classes if they suit its last layer, and a note that says so."""
        if classes is None:
            note = f"{title} has no usable list of class names."
        elif (named := len(classes.names)) != (count := self.last_layer.class_count):
            note = f"{title} names {named} classes but has {count}, so its names are not used."
            classes = None
        else:
            note = f"Class names{' and WordNet ids' if classes.ids else ''}: from {title}."
        return replace(self, classes=classes, notes=(*self.notes, note))


def model_name(text: str) -> str:
    """`text` as a name that is safe in a URL and as a folder."""
    return re.sub(r"[^A-Za-z0-9._-]+", "-", text)[:64].strip("._-") or "model"


def versions(*libraries: str) -> dict[str, str]:
    """The versions of the libraries that made a backbone."""
    return {
        library: str(importlib.import_module(library).__version__)
        for library in (*libraries, "onnx", "onnxruntime")
    }


def resolve_preprocessing(
    title: str, declared: dict[str, Any], given: dict[str, Any], channels: int | None = None
) -> tuple[Preprocessing, list[str]]:
    """Override `declared` with `given`, for a network that takes `channels`.

    Also returns sentences that say where each setting came from.
    """
    if channels not in (None, 1, 3):
        raise ModelError(f"{title} takes {channels} channels. Only grey and colour images work.")
    stale: tuple[str, ...] = ()  # a resize rule that belongs to another size or rule
    if "size" in given and "resize" not in given:
        stale = ("resize", "resize_to", "crop_rounding")
    elif "size" in given or given.get("resize", "crop") != "crop":
        stale = ("resize_to",)
    declared = {key: value for key, value in declared.items() if key not in stale}
    if channels == 1:
        declared.setdefault("channels", "gray")
    settings = declared | given
    if missing := [key for key in ("size", "mean", "std") if key not in settings]:
        flags = " and ".join(f"--{key}" for key in missing)
        raise SettingsError(
            f"{title} does not say how its images are prepared. Pass {flags} as in training, "
            "or a --preprocess file." + ("" if missing == ["size"] else f" {_HOW_TO_NORMALISE}")
        )
    preprocessing = build_preprocessing(settings)
    if channels not in (None, preprocessing.shape[0]):
        raise SettingsError(
            f"{title} takes {channels} channel(s), but channels is {preprocessing.channels}. "
            f"Set it to {'gray' if channels == 1 else 'rgb or bgr'} in the --preprocess file."
        )
    return preprocessing, _origins(title, declared, given)


def _origins(title: str, declared: dict[str, Any], given: dict[str, Any]) -> list[str]:
    taken = [key for key in Preprocessing.model_fields if key in declared and key not in given]
    origins = [
        f"{', '.join(keys)} from {origin}"
        for keys, origin in ((taken, title), (list(given), "your settings"))
        if keys
    ]
    notes = [f"Preprocessing: {'; '.join(origins)}."]
    defaults = {
        "resize": "images are stretched to size with no crop",
        "filter": "the resize filter is bilinear",
        "channels": "the channel order is RGB",
    }
    assumed = [text for key, text in defaults.items() if key not in declared | given]
    if assumed:
        notes.append(f"By default, {'; '.join(assumed)}. If training differed, use --preprocess.")
    return notes


def first_bytes(path: Path) -> bytes:
    """The start of a file of weights, which must be there, and not as a pointer to it."""
    try:
        if not path.is_file():
            raise ModelError(f"The model's weights are in {path}, which is missing. Copy it there.")
        with path.open("rb") as file:
            start = file.read(64)
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error
    if file_kind(start) == "Git LFS":
        raise ModelError(f"{path} is a Git LFS pointer, not the file itself. Run: git lfs pull")
    return start


def probably_meant(source: str) -> str:
    """For a model that is not there: the like names with a prefix or built in, and all forms."""
    prefix, _, name = source.rpartition(":")
    if not re.fullmatch(r"([\w-]+/)?[\w-]+(\.\w+_\w+)?", name):  # A file is no library's name.
        return FORMS
    near = difflib.get_close_matches(prefix.lower(), LIBRARIES) if prefix else LIBRARIES[:2]
    names = [f"{library}:{name}" for library in (["hf"] if "/" in name else near)]
    names += difflib.get_close_matches(source.lower(), ARCHITECTURES, 1, 0.8)
    return f"Did you mean {' or '.join(names)}? {FORMS}" if names else FORMS


def did_you_mean(name: str, known: Iterable[str], prefix: str = "") -> str:
    """A sentence to append to an error, or nothing."""
    choice = " or ".join(prefix + match for match in difflib.get_close_matches(name, list(known)))
    return f" Did you mean {choice}?" if choice else ""
