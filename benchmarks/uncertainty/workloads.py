"""The networks and their images, as the activations that every method is given."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from laplace_serve.calibration_jobs.data import class_indices, classes_from_data, open_dataset
from laplace_serve.calibration_jobs.features import Extractor, default_cache
from laplace_serve.calibration_jobs.rows import joined
from laplace_serve.calibration_jobs.sources import load_network
from laplace_serve.models.arrays import Activations, Floats, Ints
from laplace_serve.models.backbone import LastLayer
from laplace_serve.models.engines import Engine, open_engine

NOISE = "noise × 2000"
_NOISE_SCALE = 2000
_NOISE_BATCH = 20


@dataclass(frozen=True)
class Recipe:
    """Paths are relative to the data folder."""

    source: str
    fit: str
    pool: tuple[str, ...]
    ood: dict[str, str]
    noise_images: int
    near: tuple[str, ...] = ()
    noise_target: float | None = None  # the highest mean confidence that meets the target
    weights: str | None = None
    preprocessing: dict[str, Any] = field(default_factory=dict)


def _on_photos(source: str) -> Recipe:
    ood = {name: f"photos/{name}" for name in ("ood-textures", "ood-flowers")}
    return Recipe(source, "photos/train", ("photos/val", "photos/test"), ood, noise_images=100)


RECIPES = {
    "resnet20": Recipe(
        "resnet20",
        fit="small/cifar10-train.npz",
        pool=("small/cifar10-val.npz", "small/cifar10-test.npz"),
        ood={n: f"small/{n}.npz" for n in ("cifar100", "rooms", "textures", "fashion-mnist")},
        noise_images=500,
        near=("cifar100", "rooms"),
        noise_target=0.55,
        weights="checkpoints/resnet20-12fca82f.th",
        preprocessing={"size": 32, "mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)},
    ),
    "resnet18": _on_photos("timm:resnet18.a1_in1k"),
    "resnet50": _on_photos("timm:resnet50.a1_in1k"),
}


@dataclass(frozen=True)
class Workload:
    layer: LastLayer
    fit: Activations
    fit_labels: Ints
    pool: Activations  # each split halves it into validation and test images
    labels: Ints
    ood: dict[str, Activations]
    noise: Activations
    tuning_noise: Activations  # for a peer that needs outliers to set a parameter

    @property
    def outliers(self) -> dict[str, Activations]:
        return {NOISE: self.noise} | self.ood


def load_workload(recipe: Recipe, data: Path) -> Workload:
    weights = None if recipe.weights is None else data / recipe.weights
    network = load_network(recipe.source, weights=weights, preprocessing=recipe.preprocessing)
    engine = open_engine(network.backbone)
    digest = hashlib.sha256(network.backbone.onnx).hexdigest()
    extractor = Extractor(engine, digest, network.preprocessing, default_cache())

    datasets = [open_dataset(data / path) for path in (recipe.fit, *recipe.pool)]
    classes = network.classes or classes_from_data(datasets, network.last_layer.class_count)[0]
    rows, labels = [], []
    for dataset in datasets:
        extracted = extractor.extract(dataset)
        rows.append(extracted.rows.load())
        labels.append(class_indices(dataset, classes)[extracted.indices])
    ood = {
        name: extractor.extract(open_dataset(data / path)).rows.load()
        for name, path in recipe.ood.items()
    }
    rng, shape = np.random.default_rng(0), (recipe.noise_images, *network.preprocessing.shape)
    return Workload(
        network.last_layer,
        fit=rows[0],
        fit_labels=labels[0],
        pool=joined(rows[1:]),
        labels=np.concatenate(labels[1:]),
        ood=ood,
        noise=_run(engine, _NOISE_SCALE * rng.random(shape, np.float32)),
        tuning_noise=_run(engine, rng.standard_normal(shape, np.float32)),
    )


def _run(engine: Engine, pixels: Floats) -> Activations:
    starts = range(0, len(pixels), _NOISE_BATCH)
    return joined([engine.run(pixels[start : start + _NOISE_BATCH]) for start in starts])
