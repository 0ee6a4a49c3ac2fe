"""The networks under test, each as a bundle, a whole ONNX graph and images to send."""

import json
import logging
import shutil
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from multiprocessing import get_context
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
from PIL import Image

from laplace_serve.calibration_jobs import fit
from laplace_serve.calibration_jobs.base.progress import log
from laplace_serve.calibration_jobs.data.load import open_dataset
from laplace_serve.calibration_jobs.fitting.features import default_cache
from laplace_serve.models import LaplaceServeError

from ..uncertainty.workloads import RECIPES, Recipe
from .plain import Plain

NETWORKS = ("resnet20", "resnet18")
INT8_NETWORKS = ("resnet50", "waste", "resnet18")
CACHE = default_cache().with_name("benchmarks")
_IMAGES = 256
# With a smaller gap between two logits, engines may fairly differ on the label.
_LEAST_MARGIN = 0.01


@dataclass(frozen=True)
class Network:
    name: str
    folder: Path
    labels: dict[Path, int]  # the network's own answer to each image

    @classmethod
    def read(cls, folder: Path, file: str) -> "Network":
        labels = json.loads((folder / file).read_text())
        return cls(folder.name, folder, {folder / "images" / name: c for name, c in labels.items()})

    @property
    def bundle(self) -> Path:
        return self.folder / "bundle"


def show_progress() -> None:
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    log.propagate = False


def recipe_of(name: str) -> Recipe:
    if name != "waste":
        return RECIPES[name]
    train, val, test, new = (
        f"field/waste/{part}.zip" for part in ("train", "val", "test", "new-classes")
    )
    return Recipe("timm:resnet18", train, (val, test), {"new-classes": new}, noise_images=0)


def prepare_int8(name: str, data: Path, cache: Path) -> Network:
    prepare(name, data, cache)
    return prepare(name, data, cache, _write_int8, "labels-int8.json")


def prepare(
    name: str,
    data: Path,
    cache: Path,
    write: Callable[[str, Path, Path], None] | None = None,
    last_file: str = "labels.json",
) -> Network:
    """`write` fills the folder, and ends with `last_file`. The default is for the `NETWORKS`."""
    folder = cache.resolve() / name
    if not (folder / last_file).is_file():
        log.info("Preparing %s in %s. Delete that folder to fit it again.", name, folder)
        # In a process of its own, so that torch and its threads are gone before any timing.
        with ProcessPoolExecutor(1, get_context("spawn"), show_progress) as pool:
            try:
                pool.submit(write or _write, name, data, folder).result()
            except LaplaceServeError as error:
                sys.exit(str(error))
    return Network.read(folder, "labels.json")


def _write(name: str, data: Path, folder: Path) -> None:
    from laplace_serve.calibration_jobs.sources.torch_source import ScoresOnly, export_onnx

    recipe = recipe_of(name)
    if name == "waste":
        recipe = _fine_tuned(recipe, data, folder)
    validation, test = (data / path for path in recipe.pool)
    manifest = fit(
        recipe.source,
        data / recipe.fit,
        validation,
        out=folder / "bundle",
        weights=recipe.weights and data / recipe.weights,
        device="cpu",
        **recipe.preprocessing,
    )
    plain = Plain(folder)
    graph = export_onnx(ScoresOnly(plain.module()), manifest.preprocessing.shape)
    (folder / "whole.onnx").write_bytes(graph.SerializeToString())
    _write_labels(plain, "whole.onnx", _write_images(test, folder / "images"), "labels.json")


def _fine_tuned(recipe: Recipe, data: Path, folder: Path) -> Recipe:
    import torch

    from ..field.networks import MEAN, SIZE, STD, Task, fine_tune

    folder.mkdir(parents=True, exist_ok=True)
    if not (weights := folder / "weights.pt").exists():
        torch.save(fine_tune(Task("waste-resnet18", data, folder)).state_dict(), weights)
    rule = {"size": SIZE, "mean": MEAN, "std": STD, "resize": "stretch", "filter": "bilinear"}
    (folder / "rule.json").write_text(json.dumps(rule))
    preprocessing = {"preprocess": folder / "rule.json"}
    return replace(recipe, weights=str(weights), preprocessing=preprocessing)


def _write_int8(name: str, data: Path, folder: Path) -> None:
    """Our int8 bundle, and for the peers the graph that ONNX Runtime's guide leads to."""
    from onnxruntime import quantization

    recipe, plain = recipe_of(name), Plain(folder)
    sets = data / recipe.fit, data / recipe.pool[0]
    fit(folder / "whole.onnx", *sets, out=folder / "int8", like=folder / "bundle", int8=True)

    dataset = open_dataset(sets[0])
    input_name = onnx.load(folder / "whole.onnx").graph.input[0].name
    items = dataset.items_at(range(0, len(dataset), len(dataset) // 96))
    feeds = ({input_name: plain.decode(item)[None]} for item in items)
    quantization.quantize_static(
        folder / "whole.onnx",
        folder / "whole-int8.onnx",
        SimpleNamespace(get_next=lambda: next(feeds, None)),
        op_types_to_quantize=["Conv", "Add", "MaxPool", "Relu"],
        per_channel=True,
        reduce_range=True,  # or a CPU without VNNI saturates
        activation_type=quantization.QuantType.QUInt8,
    )
    files = sorted((folder / "images").iterdir())
    _write_labels(plain, "whole-int8.onnx", files, "labels-int8.json")


def _write_labels(plain: Plain, graph: str, files: list[Path], name: str) -> None:
    forward, labels = plain.onnx(threads=1, graph=graph), {}
    for file in files:
        logits = forward(plain.decode(file.read_bytes())[None])[0]
        if np.ptp(np.sort(logits)[-2:]) > _LEAST_MARGIN:
            labels[file.name] = int(logits.argmax())
    (plain.folder / name).write_text(json.dumps(labels))


def _write_images(source: Path, folder: Path) -> list[Path]:
    """Photos stay the JPEG files that they are, and arrays become PNG files."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    for index, item in zip(range(_IMAGES), open_dataset(source).items(), strict=False):
        if isinstance(item, bytes):
            (folder / f"{index:03d}.jpg").write_bytes(item)
        else:
            Image.fromarray(item).save(folder / f"{index:03d}.png")
    return sorted(folder.iterdir())
