"""The networks and their images, as the activations that every method is given."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from laplace_serve.calibration_jobs.base.rows import LabelledRows, Rows
from laplace_serve.calibration_jobs.data.dataset import Dataset
from laplace_serve.calibration_jobs.data.labels import class_indices, classes_from_data
from laplace_serve.calibration_jobs.data.load import open_dataset
from laplace_serve.calibration_jobs.fitting.calibration import FittedHead, calibrate
from laplace_serve.calibration_jobs.fitting.features import (
    FeatureExtractor,
    ImageFeatures,
    default_cache,
)
from laplace_serve.calibration_jobs.fitting.settings import fit_settings
from laplace_serve.calibration_jobs.fitting.spoiled_copies import CopyPlan, Spoiled, run_spoiled
from laplace_serve.calibration_jobs.fitting.statistics import FitSetStatistics, fit_statistics
from laplace_serve.calibration_jobs.sources.load import load_network
from laplace_serve.models.base.backbone import Floats, Ints, LastLayer, concatenate, select
from laplace_serve.models.bundle.manifest import FitSettings
from laplace_serve.models.engines import open_engine
from laplace_serve.models.head.head import Head, Scores

SETTINGS = fit_settings({}, None)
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


def _on_cifar(source: str, mean: tuple[float, ...], std: tuple[float, ...], **rest: Any) -> Recipe:
    return Recipe(
        source,
        fit="small/cifar10-train.npz",
        pool=("small/cifar10-val.npz", "small/cifar10-test.npz"),
        ood={n: f"small/{n}.npz" for n in ("cifar100", "rooms", "textures", "fashion-mnist")},
        noise_images=500,
        near=("cifar100", "rooms"),
        preprocessing={"size": 32, "mean": mean, "std": std},
        **rest,
    )


RECIPES = {
    "resnet20": _on_cifar(
        "resnet20",
        (0.485, 0.456, 0.406),
        (0.229, 0.224, 0.225),
        noise_target=0.55,
        weights="checkpoints/resnet20-12fca82f.th",
    ),
    "densenet": _on_cifar(
        "checkpoints/densenet100.onnx", (0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.2010)
    ),
    "resnet18": _on_photos("timm:resnet18.a1_in1k"),
    "resnet50": _on_photos("timm:resnet50.a1_in1k"),
}


@dataclass(frozen=True)
class Workload:
    layer: LastLayer
    extractor: FeatureExtractor
    fit: ImageFeatures
    fit_labels: Ints
    statistics: FitSetStatistics
    pool_sets: list[Dataset]
    pool: ImageFeatures  # each split halves it into validation and test images
    labels: Ints
    spoiled: ImageFeatures  # copies of the pool, as `fit` makes them of each of its sets
    plan: CopyPlan
    ood: dict[str, ImageFeatures]
    noise: ImageFeatures
    tuning_noise: ImageFeatures  # for a peer that needs outliers to set a parameter

    @property
    def outliers(self) -> dict[str, ImageFeatures]:
        return {NOISE: self.noise} | self.ood

    def calibrate(self, validation: Ints, settings: FitSettings = SETTINGS) -> FittedHead:
        """What `fit` makes of these rows of the pool. It sees no copy of any other row."""
        positions = np.full(len(self.labels), -1)
        positions[validation] = np.arange(len(validation))
        kept = np.flatnonzero(positions[self.plan.originals] >= 0)
        plan, copies = select(self.plan, kept), take(self.spoiled, kept)
        examples = LabelledRows(
            Rows.of(copies.activations), self.labels[plan.originals], copies.pixels
        )
        spoiled = Spoiled(plan._replace(originals=positions[plan.originals]), examples)
        clean, labels = take(self.pool, validation), self.labels[validation]
        rows = Rows.of(clean.activations)
        return calibrate(self.statistics, rows, labels, settings, clean.pixels, spoiled)


def take(images: ImageFeatures, rows: Ints) -> ImageFeatures:
    return ImageFeatures(*(part[rows] for part in images))


def score(head: Head, images: ImageFeatures) -> Scores:
    return head.score(images.activations, images.pixels)


def measure_set(extractor: FeatureExtractor, dataset: Dataset) -> ImageFeatures:
    extracted = extractor.extract(dataset)
    if extracted.skipped:
        raise SystemExit(f"Some images of {dataset.path} cannot be read. Copy the data again.")
    return ImageFeatures(*extracted.rows.load(), np.concatenate(list(extracted.read_pixels())))


def measure_inputs(extractor: FeatureExtractor, inputs: Floats) -> ImageFeatures:
    batches = np.array_split(inputs, -(-len(inputs) // _NOISE_BATCH))
    engine, preprocessing = extractor.engine, extractor.preprocessing
    return concatenate([ImageFeatures.of(engine, preprocessing, batch) for batch in batches])


def load_workload(recipe: Recipe, data: Path) -> Workload:
    weights = None if recipe.weights is None else data / recipe.weights
    source = str(data / recipe.source) if recipe.source.endswith(".onnx") else recipe.source
    network = load_network(source, weights=weights, preprocessing=recipe.preprocessing)
    engine = open_engine(network.backbone, threads=1)
    extractor = FeatureExtractor.for_backbone(
        network.backbone, network.preprocessing, engine, default_cache()
    )

    fit_set, *pool_sets = datasets = [open_dataset(data / p) for p in (recipe.fit, *recipe.pool)]
    classes = network.classes or classes_from_data(datasets, network.last_layer.class_count)[0]
    fit_labels, *labels = (class_indices(dataset, classes) for dataset in datasets)
    plans, copies, start = [], [], 0
    for dataset, truth in zip(pool_sets, labels, strict=True):
        drawn = CopyPlan.draw(len(dataset), len(fit_set))
        plan, made = run_spoiled(extractor, dataset, np.arange(len(dataset)), truth, drawn)
        plans.append(plan._replace(originals=start + plan.originals))
        copies.append(ImageFeatures(*made.rows.load(), made.pixels))
        start += len(dataset)
    rng, shape = np.random.default_rng(0), (recipe.noise_images, *network.preprocessing.shape)
    fit = measure_set(extractor, fit_set)
    return Workload(
        network.last_layer,
        extractor,
        fit=fit,
        fit_labels=fit_labels,
        statistics=fit_statistics(network.last_layer, Rows.of(fit.activations), SETTINGS),
        pool_sets=pool_sets,
        pool=concatenate([measure_set(extractor, dataset) for dataset in pool_sets]),
        labels=np.concatenate(labels),
        spoiled=concatenate(copies),
        plan=CopyPlan(*map(np.concatenate, zip(*plans, strict=True))),
        ood={
            name: measure_set(extractor, open_dataset(data / path))
            for name, path in recipe.ood.items()
        },
        noise=measure_inputs(extractor, _NOISE_SCALE * rng.random(shape, np.float32)),
        tuning_noise=measure_inputs(extractor, rng.standard_normal(shape, np.float32)),
    )
