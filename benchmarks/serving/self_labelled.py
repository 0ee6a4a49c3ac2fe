"""Bundles of networks with random weights, which cost as much to serve as trained ones.

With true labels, the fit would find such a network useless, and put hundreds of classes in each
prediction set. So the labels are drawn from the network's own, fairly sure, probabilities.
"""

import json
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from laplace_serve.calibration_jobs import fit
from laplace_serve.models.base.backbone import LastLayer
from laplace_serve.models.images.preprocessing import Preprocessing

# The top one of a thousand such logits has a mean probability of about 0.9, as in ImageNet models.
_LOGIT_SPREAD = 20


def photo_preprocessing(size: int = 224) -> Preprocessing:
    """That of torchvision's ResNet-50."""
    return Preprocessing(
        size=size,
        resize="crop",
        resize_to=size * 232 // 224,
        mean=(0.485, 0.456, 0.406),
        std=(0.229, 0.224, 0.225),
    )


def random_last_layer(features: np.ndarray, classes: int) -> LastLayer:
    """Centred, since a random network's features differ so little that one class would win."""
    weight = np.random.default_rng(0).standard_normal((classes, features.shape[1]), np.float32)
    mean = features.mean(axis=0)
    weight *= _LOGIT_SPREAD / ((features - mean) @ weight.T).std()
    return LastLayer(weight, -weight @ mean)


def fit_self_labelled(
    model: str | Path,
    files: Sequence[Path],
    logits: np.ndarray,
    fit_images: int,
    preprocessing: Preprocessing,
    folder: Path,
    **options: Any,
) -> None:
    """Write `folder`/bundle. The first `fit_images` files are the fit set; the rest validate."""
    classes = [f"class_{index:04d}" for index in range(logits.shape[1])]
    labels = (logits + np.random.default_rng(0).gumbel(size=logits.shape)).argmax(axis=1)
    with tempfile.TemporaryDirectory() as temporary:
        work = Path(temporary)
        for index, (file, label) in enumerate(zip(files, labels, strict=True)):
            home = work / ("fit" if index < fit_images else "val") / classes[label]
            home.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, home / f"{index}{file.suffix}")
        (work / "preprocess.json").write_text(json.dumps(preprocessing.model_dump()))
        fit(
            model,
            work / "fit",
            work / "val",
            out=folder / "bundle",
            classes=classes,
            preprocess=work / "preprocess.json",
            cache=work / "features",
            **options,
        )


def clear_labels(files: Sequence[Path], logits: np.ndarray) -> dict[Path, int]:
    """Of the half with the widest lead, which no rounding on any device will change."""
    second, first = np.sort(logits)[:, -2:].T
    clear = (first - second).argsort()[len(files) // 2 :]
    return {files[index]: int(logits[index].argmax()) for index in sorted(clear)}
