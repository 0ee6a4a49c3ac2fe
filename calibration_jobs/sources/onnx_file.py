"""model.onnx, with the preprocessing that its input and metadata declare. Needs no torch."""

import hashlib
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import external_data_helper
from onnx.checker import ValidationError

from ...models.base.backbone import Backbone
from ...models.base.errors import ModelError, SettingsError
from ...models.images.preprocessing import Preprocessing
from .class_names import metadata_classes
from .graph.dataflow import walk_graphs
from .graph.inputs import InputLayout, input_layout
from .graph.split import split_model
from .network import Network, first_bytes, model_name, resolve_preprocessing, versions

MAX_BYTES = 2**31 - 1  # protobuf's limit on one message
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
_OR_MEND_THE_FILE = (
    "(--preprocess and --like may set this too). "
    "If the metadata is wrong, delete that entry from the file's metadata_props."
)


def load_onnx(path: Path, given: dict[str, Any]) -> Network:
    model = read_onnx(path)
    # The whole model, so that weights in a side file count too.
    digest = hashlib.sha256(model.SerializeToString()).hexdigest()
    metadata = {entry.key.lower(): entry.value.strip() for entry in model.metadata_props}
    preprocessing, notes = _preprocessing(path.name, input_layout(model), metadata, given)
    split = split_model(model, preprocessing.shape)
    return Network(
        backbone=Backbone(split.onnx),
        last_layer=split.last_layer,
        preprocessing=preprocessing,
        name=model_name(path.stem),
        provenance={"source": path.name, "weights_sha256": digest, **versions()},
        notes=(*notes, *split.notes),
    ).with_classes(metadata_classes(metadata), path.name)


def read_onnx(path: Path) -> onnx.ModelProto:
    """Load a model together with the weights that it keeps in side files."""
    _check_files(path)
    try:
        model = onnx.load_model_from_string(path.read_bytes())
    except DecodeError:
        model = onnx.ModelProto()
    if not model.graph.node or not model.opset_import:
        raise ModelError(
            f"{path} is not an ONNX model, or is cut short. Copy it again, or export the network "
            "to ONNX. A torch checkpoint goes to --weights, with its architecture as --model."
        )
    try:
        _load_side_files(model, path)
    except (OSError, ValueError, ValidationError) as error:
        raise ModelError(
            f"Cannot read the weights that {path} keeps in a side file: {error} "
            "Copy the model and its side file again, as plain files in one folder."
        ) from error
    return model


def _load_side_files(model: onnx.ModelProto, path: Path) -> None:
    entries = []
    for graph in walk_graphs(model.graph):
        constants = (attribute.t for node in graph.node for attribute in node.attribute)
        for tensor in (*graph.initializer, *constants):
            if external_data_helper.uses_external_data(tensor):
                entries += [each for each in tensor.external_data if each.key == "location"]
    files = [path.parent / entry.value for entry in entries]
    _check_files(path, *set(files))
    # onnx refuses links, so that a model cannot read arbitrary files. A Hugging Face cache links
    # model and weights into one folder, so follow only links to files beside the real model.
    folder = path.parent
    if all(file.resolve().parent == path.resolve().parent for file in files):
        folder = path.resolve().parent
        for entry, file in zip(entries, files, strict=True):
            entry.value = file.resolve().name
    external_data_helper.load_external_data_for_model(model, str(folder))


def _check_files(path: Path, *side_files: Path) -> None:
    for file in (path, *side_files):
        first_bytes(file)
    if (size := sum(file.stat().st_size for file in (path, *side_files))) > MAX_BYTES:
        raise ModelError(
            f"{path} takes {size / 2**30:.1f} GB with its weights, and a bundle holds a network "
            "of up to 2 GB. Export it in float16, or use a smaller network."
        )


def _preprocessing(
    title: str, layout: InputLayout, metadata: dict[str, str], given: dict[str, Any]
) -> tuple[Preprocessing, list[str]]:
    def says(key: str) -> str:
        return f"The metadata of {title} says {key}={metadata[key.lower()]}"

    form, span, gamma = (metadata.get(key.lower(), "").lower() for key in (_FORMAT, _RANGE, _GAMMA))
    size, takes_bytes = (layout.height, layout.width), layout.dtype == np.uint8
    declared: dict[str, Any] = {} if None in size else {"size": size}
    unused = [_GAMMA] if gamma not in ("", "srgb") else []
    if form in _CHANNELS and layout.channels in (None, 1 if form == "gray8" else 3):
        declared["channels"] = _CHANNELS[form]
    elif form:
        unused.append(_FORMAT)
    if takes_bytes and span == "nominalrange_16_235":
        raise ModelError(
            f"{says(_RANGE)}, and uint8 pixels can be fed only from 0 to 255. "
            "Export it with a float input."
        )
    if takes_bytes:
        declared |= {"mean": 0, "std": 1}  # the backbone turns 0–1 back into bytes
    elif span in _RANGES:
        black, white = _RANGES[span]
        declared |= {"mean": -black / (white - black), "std": 1 / (white - black)}
    if span not in ("", *(["nominalrange_0_255"] if takes_bytes else _RANGES)):
        unused.append(_RANGE)

    preprocessing, notes = resolve_preprocessing(title, declared, given, layout.channels)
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
            f"{says(_FORMAT)}, but channels is {preprocessing.channels}. "
            f"Set channels to {channels} {_OR_MEND_THE_FILE}"
        )
    if span in _RANGES and not takes_bytes:
        notes += _check_range(preprocessing, span, says(_RANGE))
    why = "its input cannot be fed in that way. Check with --expect"
    return preprocessing, notes + [f"{says(key)}, which is not used: {why}." for key in unused]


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
