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
from .class_names import declared_classes
from .graph.dataflow import read_onnx
from .graph.inputs import InputLayout, input_layout
from .graph.split import split_model
from .network import Network, model_name, resolve_preprocessing, usable_classes, versions

_FORMAT, _RANGE, _GAMMA = (
    "Image.BitmapPixelFormat",
    "Image.NominalPixelRange",
    "Image.ColorSpaceGamma",
)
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
    metadata = ImageMetadata(title, model, layout)
    size = (layout.height, layout.width)
    declared = metadata.settings | ({} if None in size else {"size": size})
    takes_bytes = layout.dtype == np.uint8
    if takes_bytes:
        declared |= {"mean": 0, "std": 1}  # the backbone turns 0–1 back into bytes
    preprocessing, notes = resolve_preprocessing(
        title, declared=declared, given=given, channels=layout.channels
    )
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
    metadata.check(preprocessing)
    return preprocessing, [*notes, *metadata.notes]


class ImageMetadata:
    """The preprocessing settings in ONNX's standard Image.* metadata."""

    def __init__(self, title: str, model: onnx.ModelProto, layout: InputLayout) -> None:
        found = {entry.key.lower(): entry.value.strip() for entry in model.metadata_props}
        keys = (key for key in (_FORMAT, _RANGE, _GAMMA) if found.get(key.lower()))
        self.title, self.entries = title, {key: found[key.lower()] for key in keys}
        self.settings: dict[str, Any] = {}
        self.notes: list[str] = []
        self._read_format(layout.channels)
        self._read_range(takes_bytes=layout.dtype == np.uint8)
        if self._value(_GAMMA) not in ("", "srgb"):
            self._note_ignored(_GAMMA, "pixels are fed as the image files hold them")

    def check(self, preprocessing: Preprocessing) -> None:
        """Stop if the user's settings contradict the file."""
        if (channels := self.settings.get("channels")) not in (None, preprocessing.channels):
            raise self._contradiction(
                _FORMAT, f"channels is {preprocessing.channels}", f"Set channels to {channels}"
            )
        if "std" not in self.settings:
            return
        mean, std = np.broadcast_arrays(preprocessing.mean, preprocessing.std)
        fed = (np.array([0, 1]) - mean[:, None]) / std[:, None]  # black and white, by channel
        matched = [name for name, ends in _RANGES.items() if np.allclose(fed, ends, atol=1e-2)]
        if matched == [self._value(_RANGE)]:
            return
        span = f"--mean and --std give pixels from {fed.min():.3g} to {fed.max():.3g}"
        if matched or np.abs(np.log(std / self.settings["std"])).max() > np.log(_MOST_RESCALING):
            raise self._contradiction(_RANGE, span, "Leave out --mean and --std")
        self.notes.append(f"{self._says(_RANGE)}. Your {span} instead.")

    def _read_format(self, channel_count: int | None) -> None:
        channels = _CHANNELS.get(self._value(_FORMAT))
        if channels and channel_count in (None, 1 if channels == "gray" else 3):
            self.settings["channels"] = channels
        elif _FORMAT in self.entries:
            self._note_ignored(_FORMAT, "it is no format of the model's input")

    def _read_range(self, takes_bytes: bool) -> None:
        ends = _RANGES.get(self._value(_RANGE))
        if takes_bytes and ends == (16, 235):
            raise ModelError(
                f"{self._says(_RANGE)}, and uint8 pixels can be fed only from 0 to 255. "
                "Export it with a float input."
            )
        if ends and not takes_bytes:
            black, white = ends
            self.settings |= {"mean": -black / (white - black), "std": 1 / (white - black)}
        elif _RANGE in self.entries and ends != (0, 255):
            self._note_ignored(_RANGE, "it is no range of the model's input")

    def _value(self, key: str) -> str:
        return self.entries.get(key, "").lower()

    def _says(self, key: str) -> str:
        return f"The metadata of {self.title} says {key}={self.entries[key]}"

    def _note_ignored(self, key: str, cause: str) -> None:
        self.notes.append(f"{self._says(key)}, which is not used: {cause}. Check with --expect.")

    def _contradiction(self, key: str, fact: str, remedy: str) -> SettingsError:
        return SettingsError(
            f"{self._says(key)}, but {fact}. {remedy} (--preprocess and --like may set this too). "
            "If the metadata is wrong, delete that entry from the file's metadata_props."
        )
