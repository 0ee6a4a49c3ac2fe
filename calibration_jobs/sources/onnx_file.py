"""model.onnx, read with no torch."""

import hashlib
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from ...models.base.backbone import Backbone
from ...models.base.errors import SettingsError
from ...models.images.preprocessing import Preprocessing
from ..data import ClassList
from .graph import declared_classes, input_layout, read_onnx, split_model
from .image_metadata import ImageMetadata
from .network import Network, model_name, settle_classes, versions
from .settings import settle_preprocessing


def load_onnx(path: Path, given: dict[str, Any]) -> Network:
    model = read_onnx(path)
    # The whole model, so that weights in a side file count too.
    digest = hashlib.sha256(model.SerializeToString()).hexdigest()
    preprocessing, notes = _preprocessing(path.name, model, given)
    names = declared_classes(model)
    split = split_model(model, shape=preprocessing.shape)
    classes, class_note = settle_classes(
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
    metadata = ImageMetadata.read(title, model, layout)
    size = (layout.height, layout.width)
    declared = metadata.settings | ({} if None in size else {"size": size})
    takes_bytes = layout.dtype == np.uint8
    if takes_bytes:
        declared |= {"mean": 0, "std": 1}  # the backbone turns 0–1 back into bytes
    preprocessing, notes = settle_preprocessing(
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
