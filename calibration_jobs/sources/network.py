"""The result of loading a source, and what all sources share: names, preprocessing and hints."""

import difflib
import importlib
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...models.base.backbone import Backbone, LastLayer
from ...models.base.errors import ModelError, SettingsError
from ...models.images.preprocessing import Preprocessing, build_preprocessing
from ...models.networks import ARCHITECTURES
from ..data.class_lists import ClassList

_HOW_TO_NORMALISE = (
    "Mean and std apply to pixels scaled to 0–1: for ImageNet's, pass --mean 0.485,0.456,0.406 "
    "--std 0.229,0.224,0.225; for plain 0–1 pixels, --mean 0 --std 1; for 0–255 pixels, "
    "--mean 0 --std 0.00392156863 (that is 1/255)."
)
_SPELLINGS = {"timm": "timm", "torchvision": "torchvision", "tv": "torchvision"}
_SPELLINGS |= dict.fromkeys(("hf", "huggingface", "transformers"), "hf")
_IMAGENET_NETWORK = re.compile(r"resnet(18|34|50|101|152)|(densenet|resnext|wide_resnet)\d\w+")


@dataclass(frozen=True)
class Network:
    backbone: Backbone
    last_layer: LastLayer
    preprocessing: Preprocessing
    classes: ClassList | None
    name: str  # the default model name
    provenance: dict[str, str]  # file names but no folders: a bundle gets passed around
    notes: tuple[str, ...]  # where settings came from, and each assumption
    output_is_guessed: bool = False  # Another of its outputs could be the logits too.


def model_name(text: str) -> str:
    """`text` as a name that is safe in a URL and as a folder."""
    return re.sub(r"[^A-Za-z0-9._-]+", "-", text)[:64].strip("._-") or "model"


def usable_classes(
    title: str, classes: ClassList | None, last_layer: LastLayer
) -> tuple[ClassList | None, str]:
    """The source's classes if they suit its last layer, and a sentence that says so."""
    if classes is None:
        return None, f"{title} has no usable list of class names."
    if len(classes.names) != last_layer.class_count:
        return None, (
            f"{title} names {len(classes.names)} classes but has {last_layer.class_count}, "
            "so its names are not used."
        )
    return classes, f"Class names{' and WordNet ids' if classes.ids else ''}: from {title}."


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
    declared = _without_overridden_resize(declared, given)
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
    return preprocessing, _origins(title, declared, given, preprocessing)


def _without_overridden_resize(declared: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """The declared settings, less a resize rule that belongs to another size or rule."""
    stale: set[str] = set()
    if "size" in given:
        stale = {"resize_to"} if "resize" in given else {"resize", "resize_to", "crop_rounding"}
    elif given.get("resize", "crop") != "crop":
        stale = {"resize_to"}
    return {key: value for key, value in declared.items() if key not in stale}


def _origins(
    title: str, declared: dict[str, Any], given: dict[str, Any], preprocessing: Preprocessing
) -> list[str]:
    taken = [key for key in Preprocessing.model_fields if key in declared and key not in given]
    origins = [
        f"{', '.join(keys)} from {origin}"
        for keys, origin in ((taken, title), (list(given), "your settings"))
        if keys
    ]
    notes = [f"Preprocessing: {'; '.join(origins)}."]
    defaults = {
        "resize": "images are stretched to size with no crop",
        "filter": f"the resize filter is {preprocessing.filter}",
        "channels": "the channel order is RGB",
    }
    assumed = [text for key, text in defaults.items() if key not in declared | given]
    if assumed:
        notes.append(f"By default, {'; '.join(assumed)}. If training differed, use --preprocess.")
    return notes


def did_you_mean(name: str, known: Iterable[str], prefix: str = "") -> str:
    return _suggestion(prefix + match for match in difflib.get_close_matches(name, list(known)))


def similar_sources(source: str) -> str:
    """A sentence to append to an error, or nothing."""
    prefix, colon, name = source.partition(":")
    if colon:
        close = difflib.get_close_matches(prefix.lower(), _SPELLINGS, n=1) if name else []
        return _suggestion(f"{_SPELLINGS[spelling]}:{name}" for spelling in close)
    if _IMAGENET_NETWORK.fullmatch(source):
        return _suggestion([f"torchvision:{source}", f"timm:{source}"])
    path = Path(source)
    if re.fullmatch(r"[\w-]+/[\w-]+", source) and not path.parent.is_dir():
        return _suggestion([f"hf:{source}"])
    files = difflib.get_close_matches(path.name, [file.name for file in path.parent.glob("*")])
    return did_you_mean(source, ARCHITECTURES) or _suggestion(
        str(path.parent / file) for file in files
    )


def _suggestion(names: Iterable[str]) -> str:
    choice = " or ".join(names)
    return f" Did you mean {choice}?" if choice else ""


def exported_program(subject: str) -> str:
    return (
        f"{subject} an exported program (torch.export), whose mode and input sizes are fixed. "
        "Use the module that it was exported from. Or export it to ONNX and fit that file: "
        'pip install onnxscript, then torch.onnx.export(torch.export.load(FILE), f="model.onnx").'
    )
