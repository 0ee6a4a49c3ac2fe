"""Labelled images at the network's size, decoded once and kept on disk."""

import hashlib
import math
import shutil
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...models.base.backbone import Floats, Ints
from ...models.base.choices import Augmentation
from ...models.base.errors import DataError, ImageError, SettingsError
from ...models.engines.pipeline import run_in_order
from ...models.images.decoding import decode_image
from ...models.images.preprocessing import Preprocessing
from ..base.progress import log, progress
from ..data.dataset import Dataset
from ..data.npz import NpzDataset
from ..fitting.features import report_skipped

# 16 bits hold each level of an 8-bit or 16-bit image exactly, in half the room of floats.
_WHITE = 65535
_STATISTICS_IMAGES = 2000
_SAMPLED_FILES = 32
# The built-in networks are made for small images.
_SIDES = (16, 64)


@dataclass(frozen=True)
class Examples:
    levels: np.ndarray  # uint16, NCHW
    labels: Ints
    digest: str = ""  # of both, whatever the names and dates of the files

    def __len__(self) -> int:
        return len(self.labels)

    def batch(self, rows: Ints, device: str) -> tuple[Tensor, Tensor]:
        """Pixels from 0 to 1, and their labels."""
        pixels = torch.from_numpy(self.levels[rows].astype(np.float32)).to(device)
        return pixels / _WHITE, torch.from_numpy(self.labels[rows]).to(device)

    def mean_and_std(self) -> dict[str, tuple[float, ...]]:
        """Of each channel, over images from all parts of the set."""
        rows = range(0, len(self), math.ceil(len(self) / _STATISTICS_IMAGES))
        images = (self.levels[row] / _WHITE for row in rows)
        mean, square = np.mean([(x.mean((1, 2)), (x * x).mean((1, 2))) for x in images], axis=0)
        std = np.sqrt(np.maximum(square - mean**2, 1e-4))
        return {"mean": tuple(mean.round(4).tolist()), "std": tuple(std.round(4).tolist())}


def read_examples(
    dataset: Dataset, labels: Ints, preprocessing: Preprocessing, folder: Path, listing: str
) -> Examples:
    """The readable images that have a label. Their file in `folder` has no name, and so goes
    with the process. If many images are skipped, the file `listing` names them.
    """
    needed, free = 2 * len(dataset) * math.prod(preprocessing.shape), shutil.disk_usage(folder).free
    if needed > free:
        raise SettingsError(
            f"The decoded images of {dataset.path} need {needed / 1e9:.1f} GB while training runs, "
            f"and {folder} has {free / 1e9:.1f} GB free. Give another --out, or a smaller --size."
        )
    unnormalised = preprocessing.model_copy(update={"mean": (0.0,), "std": (1.0,)})
    usable, skipped, digest = labels >= 0, {}, hashlib.sha256()

    def levels_of(batch: np.ndarray) -> np.ndarray:
        return to_levels(unnormalised.network_input(batch))

    with (
        tempfile.TemporaryFile(dir=folder) as file,
        progress(f"Reading {dataset.path}", len(dataset)) as advance,
    ):
        for batch in run_in_order(enumerate(dataset.items()), unnormalised, levels_of):
            for index, row in batch.rows:
                if isinstance(row, ImageError):
                    usable[index], skipped[index] = False, str(row)
                elif usable[index] and batch.output is not None:
                    file.write(content := batch.output[row].tobytes())
                    digest.update(content + labels[index].tobytes())
            advance(len(batch.rows))
        report_skipped(dataset, skipped, folder / listing)
        if not usable.any():
            raise DataError(f"No image in {dataset.path} is both labelled and readable. Fix them.")
        file.flush()
        levels = np.memmap(file, np.uint16, "r", shape=(int(usable.sum()), *preprocessing.shape))
    if unlabelled := int((labels < 0).sum()):
        log.warning("Left out %d image(s) of %s with no label", unlabelled, dataset.path)
    return Examples(levels, labels[usable], digest.hexdigest())


def infer_image_format(dataset: Dataset) -> dict[str, Any]:
    """The median size of the images, within limits, and whether all of a sample are grey."""
    # All images of an .npz file have one form, and only the first is quick to reach.
    count = 1 if isinstance(dataset, NpzDataset) else min(len(dataset), _SAMPLED_FILES)
    sizes, colour = [], False
    for item in map(dataset.item, np.linspace(0, len(dataset) - 1, count).astype(int).tolist()):
        with suppress(ImageError):  # It is reported when all images are read.
            if not isinstance(item, ImageError):
                image = decode_image(item)
                sizes.append(image.size[::-1])
                colour = colour or image.mode != "L"
    size = np.median(sizes, axis=0) if sizes else np.array(_SIDES[1:] * 2)
    size = np.maximum(size * min(1, _SIDES[1] / size.max()), _SIDES[0]).round().astype(int)
    return {"size": tuple(size.tolist()), "channels": "rgb" if colour or not sizes else "gray"}


def to_levels(pixels: Floats) -> np.ndarray:
    return np.rint(pixels * _WHITE).astype(np.uint16)


def augmented(pixels: Tensor, augmentation: Augmentation) -> Tensor:
    """Each image shifted by up to an eighth of its sides over black, and perhaps mirrored."""
    if augmentation == "none":
        return pixels
    count, _, height, width = pixels.shape
    down, across = height // 8, width // 8
    padded = torch.nn.functional.pad(pixels, (across, across, down, down))
    tops, lefts = (torch.randint(2 * most + 1, (count,)).tolist() for most in (down, across))
    places = zip(padded, tops, lefts, strict=True)
    crops = torch.stack([x[:, top : top + height, left : left + width] for x, top, left in places])
    if augmentation == "crop":
        return crops
    mirrored = (torch.rand(count, 1, 1, 1) < 0.5).to(pixels.device)
    return torch.where(mirrored, crops.flip(3), crops)
