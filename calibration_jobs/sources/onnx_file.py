"""model.onnx, with the preprocessing that its input and metadata declare. Needs no torch."""

import hashlib
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from ...models.base.backbone import Backbone
from ...models.base.errors import ModelError, SettingsError
from ...models.images.preprocessing import Preprocessing
from ..data.class_lists import ClassList
from .graph.dataflow import read_onnx
from .graph.inputs import input_layout
from .graph.split import split_model
from .network import (
    Network,
    declared_classes,
    model_name,
    resolve_preprocessing,
    usable_classes,
    versions,
)

# ONNX's standard metadata for images.
_FORMAT = "Image.BitmapPixelFormat"
_RANGE = "Image.NominalPixelRange"
_GAMMA = "Image.ColorSpaceGamma"
_CHANNELS = {"gray8": "gray", "rgb8": "rgb", "bgr8": "bgr", "rgba8": "rgb", "bgra8": "bgr"}
# The values of black and white.
_RANGES = {
    "nominalrange_0_255": (0, 255),
    "normalized_0_1": (0, 1),
    "normalized_1_1": (-1, 1),
    "nominalrange_16_235": (16, 235),
}
# Standardising changes the scale by about four. Mistaking 0–1 for 0–255 does so by far more.
_MOST_RESCALING = 10
_UNUSED_BECAUSE = {
    _FORMAT: "it is no format of the model's input",
    _RANGE: "it is no range of the model's input",
    _GAMMA: "pixels are fed as the image files hold them",
}
_OR_MEND_THE_FILE = (
    "(--preprocess and --like may set this too). "
    "If the metadata is wrong, delete that entry from the file's metadata_props."
)


def load_onnx(path: Path, given: dict[str, Any]) -> Network:
    model = read_onnx(path)
    # The whole model, so that weights in a side file count too.
    digest = hashlib.sha256(model.SerializeToString()).hexdigest()
    preprocessing, notes = _preprocessing(path.name, model, given)
    names = declared_classes(model)
    split = split_model(model, shape=preprocessing.shape)
    classes, class_note = usable_classes(
        path.name, ClassList(tuple(names)) if names else None, split.last_layer
    )
    return Network(
        backbone=Backbone(split.onnx),
        last_layer=split.last_layer,
        preprocessing=preprocessing,
        classes=classes,
        name=model_name(path.stem),
        provenance={"source": path.name, "weights_sha256": digest, **versions()},
        notes=(*notes, *split.notes, class_note),
    )


def _preprocessing(
    title: str, model: onnx.ModelProto, given: dict[str, Any]
) -> tuple[Preprocessing, list[str]]:
    layout = input_layout(model)
    size, takes_bytes = (layout.height, layout.width), layout.dtype == np.uint8
    found = {entry.key.lower(): entry.value.strip() for entry in model.metadata_props}
    entries = {key: found[key.lower()] for key in _UNUSED_BECAUSE if found.get(key.lower())}
    says = {key: f"The metadata of {title} says {key}={value}" for key, value in entries.items()}
    form, span, gamma = (entries.get(key, "").lower() for key in (_FORMAT, _RANGE, _GAMMA))

    declared: dict[str, Any] = {} if None in size else {"size": size}
    if form in _CHANNELS and layout.channels in (None, 1 if form == "gray8" else 3):
        declared["channels"] = _CHANNELS[form]
    if takes_bytes and span == "nominalrange_16_235":
        raise ModelError(
            f"{says[_RANGE]}, and uint8 pixels can be fed only from 0 to 255. "
            "Export it with a float input."
        )
    if takes_bytes:
        declared |= {"mean": 0, "std": 1}  # the backbone turns 0–1 back into bytes
    elif span in _RANGES:
        black, white = _RANGES[span]
        declared |= {"mean": -black / (white - black), "std": 1 / (white - black)}
    preprocessing, notes = resolve_preprocessing(title, declared, given, layout.channels)
    is_used = {
        _FORMAT: "channels" in declared,
        _RANGE: span == "nominalrange_0_255" if takes_bytes else span in _RANGES,
        _GAMMA: gamma == "srgb",
    }
    notes += [
        f"{says[key]}, which is not used: {_UNUSED_BECAUSE[key]}. Check with --expect."
        for key in entries
        if not is_used[key]
    ]

    if any(fixed not in (None, side) for fixed, side in zip(size, preprocessing.size, strict=True)):
        fixed = "×".join(str(side or "any") for side in size)
        raise SettingsError(
            f"{title} takes only {fixed} images, but the size given is "
            f"{preprocessing.size[0]}×{preprocessing.size[1]}. Correct --size, or leave it out."
        )
    if takes_bytes and (any(preprocessing.mean) or set(preprocessing.std) != {1}):
        raise SettingsError(
            f"{title} takes uint8 pixels and normalises them itself. Leave out --mean and --std."
        )
    if (channels := declared.get("channels")) not in (None, preprocessing.channels):
        raise SettingsError(
            f"{says[_FORMAT]}, but channels is {preprocessing.channels}. "
            f"Set channels to {channels} {_OR_MEND_THE_FILE}"
        )
    if span in _RANGES and not takes_bytes:
        notes += _check_range(preprocessing, span, says[_RANGE])
    return preprocessing, notes


def _check_range(preprocessing: Preprocessing, span: str, says: str) -> list[str]:
    """Stop if mean and std contradict the file's range of pixels. If they only differ, say so."""
    mean, std = np.broadcast_arrays(preprocessing.mean, preprocessing.std)
    fed = (np.array([0, 1]) - mean[:, None]) / std[:, None]  # black and white, by channel
    matched = [name for name, ends in _RANGES.items() if np.allclose(fed, ends, atol=1e-2)]
    if matched == [span]:
        return []
    fact = f"--mean and --std give pixels from {fed.min():.3g} to {fed.max():.3g}"
    if matched or np.abs(np.log(std * np.ptp(_RANGES[span]))).max() > np.log(_MOST_RESCALING):
        raise SettingsError(f"{says}, but {fact}. Leave out --mean and --std {_OR_MEND_THE_FILE}")
    return [f"{says}. Your {fact} instead."]
