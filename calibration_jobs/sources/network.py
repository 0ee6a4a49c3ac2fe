"""The result of loading a source: backbone, last layer, preprocessing and classes."""

import importlib
import re
from dataclasses import dataclass

from ...models.base.backbone import Backbone, LastLayer
from ...models.images.preprocessing import Preprocessing
from ..data import ClassList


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
