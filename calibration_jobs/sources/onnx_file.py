"""model.onnx, read with no torch."""

import hashlib
from pathlib import Path
from typing import Any

from ...models.backbone import Backbone
from ...models.errors import SettingsError
from ..data import ClassList
from .graph import declared_classes, input_layout, read_onnx, split_model
from .network import Network, model_name, settle_classes, versions
from .settings import settle_preprocessing


def load_onnx(path: Path, given: dict[str, Any]) -> Network:
    model = read_onnx(path)
    # The whole model, so that weights in a side file count too.
    digest = hashlib.sha256(model.SerializeToString()).hexdigest()
    layout = input_layout(model)
    size = (layout.height, layout.width)
    preprocessing, notes = settle_preprocessing(
        path.name,
        declared={} if None in size else {"size": size},
        given=given,
        channels=layout.channels,
    )
    if any(fixed not in (None, side) for fixed, side in zip(size, preprocessing.size, strict=True)):
        fixed = "×".join(str(side or "any") for side in size)
        raise SettingsError(
            f"{path.name} takes only {fixed} images, but the size given is "
            f"{preprocessing.size[0]}×{preprocessing.size[1]}. Correct --size, or leave it out."
        )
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
        notes=(*notes, class_note),
    )
