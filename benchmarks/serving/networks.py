"""The networks under test, each as a bundle, a whole ONNX graph and images to send."""

import json
import logging
import shutil
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path

import numpy as np
from PIL import Image

from laplace_serve.calibration_jobs import fit
from laplace_serve.calibration_jobs.base.progress import log
from laplace_serve.calibration_jobs.data import open_dataset
from laplace_serve.calibration_jobs.fit.features import default_cache
from laplace_serve.models import LaplaceServeError

from ..uncertainty.workloads import RECIPES
from .plain import Plain

NETWORKS = ("resnet20", "resnet18")
CACHE = default_cache().with_name("benchmarks")
_IMAGES = 256
# With a smaller gap between two logits, engines may fairly differ on the label.
_LEAST_MARGIN = 0.01


@dataclass(frozen=True)
class Network:
    name: str
    folder: Path
    labels: dict[Path, int]  # the network's own answer to each image

    @property
    def bundle(self) -> Path:
        return self.folder / "bundle"


def show_progress() -> None:
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    log.propagate = False


def prepare(
    name: str, data: Path, cache: Path, write: Callable[[str, Path, Path], None] | None = None
) -> Network:
    """`write` fills the folder, with labels.json last. The default is for the `NETWORKS`."""
    folder = cache.resolve() / name
    if not (folder / "labels.json").is_file():
        log.info("Preparing %s in %s. Delete that folder to fit it again.", name, folder)
        # In a process of its own, so that torch and its threads are gone before any timing.
        with ProcessPoolExecutor(1, get_context("spawn"), show_progress) as pool:
            try:
                pool.submit(write or _write, name, data, folder).result()
            except LaplaceServeError as error:
                sys.exit(str(error))
    labels = json.loads((folder / "labels.json").read_text())
    return Network(name, folder, {folder / "images" / file: c for file, c in labels.items()})


def _write(name: str, data: Path, folder: Path) -> None:
    from laplace_serve.calibration_jobs.sources.export import ScoresOnly, export_onnx

    recipe = RECIPES[name]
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
    forward, labels = plain.onnx(threads=1), {}
    for file in _write_images(test, folder / "images"):
        logits = forward(plain.decode(file.read_bytes())[None])[0]
        if np.ptp(np.sort(logits)[-2:]) > _LEAST_MARGIN:
            labels[file.name] = int(logits.argmax())
    (folder / "labels.json").write_text(json.dumps(labels))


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
