"""Unusual inputs that need no data of their own: the built-in sets, and scaled-up images."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from scipy.ndimage import gaussian_filter

from ...models.base.arrays import Floats, Ints
from ...models.base.errors import DataError, ImageError
from ...models.images.preprocessing import Preprocessing
from ...models.predictor import Predictor
from ..base.progress import progress
from ..base.rows import concatenate, sample_mask
from ..data import Dataset
from .records import METHODS, Records, ScoredSet

FAR_AWAY = "far-away"
IMAGES_A_SET = 200
SCALES = (1, 2, 3, 5, 10, 30, 100, 300, 1000, 10_000)
_IMAGES_A_SCALE = 48
_VALUES_A_BATCH = 8 * 3 * 224 * 224

# Each takes an image's number and the network's input shape, and gives pixels with white at 1.
_GENERATED: dict[str, Callable[[int, tuple[int, ...]], Floats]] = {
    "noise": lambda number, shape: np.random.default_rng(number).random(shape),
    FAR_AWAY: lambda number, shape: 2000 * np.random.default_rng(number).random(shape),
    "blank": lambda number, shape: np.full(shape, number / (IMAGES_A_SET - 1)),
}
_SPOILED: dict[str, Callable[[Floats], Floats]] = {
    "blur": lambda pixels: gaussian_filter(pixels, min(pixels.shape[2:]) / 16, axes=(2, 3)),
    "overexposed": lambda pixels: np.minimum(4 * pixels, 1),
    "underexposed": lambda pixels: pixels / 10,
}


def score_built_in(predictor: Predictor, data: ScoredSet) -> dict[str, Records]:
    preprocessing = predictor.preprocessing
    sources = _sample(data, IMAGES_A_SET)
    pieces: dict[str, list[Records]] = {name: [] for name in _GENERATED | _SPOILED}
    total = len(_GENERATED) * IMAGES_A_SET + len(_SPOILED) * len(sources)
    with progress(f"{predictor.name}: built-in sets", total) as advance:
        for numbers in _batches(np.arange(IMAGES_A_SET), preprocessing):
            for name, generate in _GENERATED.items():
                pixels = np.stack([generate(n, preprocessing.shape) for n in numbers.tolist()])
                pieces[name].append(_score(predictor, preprocessing.normalise(pixels), numbers))
                advance(len(numbers))
        for positions in _batches(sources, preprocessing):
            originals = read_again(data.dataset, positions, preprocessing)
            for name, spoil in _SPOILED.items():
                inputs = preprocessing.normalise(spoil(originals))
                pieces[name].append(_score(predictor, inputs, positions))
                advance(len(positions))
    return {name: concatenate(parts) for name, parts in pieces.items()}


def confidence_by_scale(predictor: Predictor, data: ScoredSet) -> list[dict[str, Any]]:
    """The mean top probability on δx, where x is the network's input for an image of `data`."""
    preprocessing = predictor.preprocessing
    sources = _sample(data, _IMAGES_A_SCALE)
    pieces: dict[int, list[Records]] = {scale: [] for scale in SCALES}
    with progress(f"{predictor.name}: scaled inputs", len(sources) * len(SCALES)) as advance:
        for positions in _batches(sources, preprocessing):
            inputs = preprocessing.normalise(read_again(data.dataset, positions, preprocessing))
            for scale in SCALES:
                pieces[scale].append(_score(predictor, inputs * np.float32(scale), positions))
                advance(len(positions))
    points = []
    for scale, parts in pieces.items():
        top = concatenate(parts).top_probability
        if len(top):
            means = dict(zip(METHODS, top.mean(axis=0).tolist(), strict=True))
            points.append({"scale": scale, "images": len(top), **means})
    return points


def read_again(dataset: Dataset, positions: Ints, preprocessing: Preprocessing) -> Floats:
    """Images that were scored before, at the network's size and in 0–1."""
    pictures = []
    for position in positions.tolist():
        try:
            item = dataset.item(position)
            if isinstance(item, ImageError):
                raise item
            pictures.append(preprocessing.scaled(item))
        except ImageError as error:
            raise DataError(
                f"{dataset.locate(position)} changed during the evaluation ({error}) "
                "Run it again on data that nothing else writes to."
            ) from None
    return np.stack(pictures)


def _sample(data: ScoredSet, most: int) -> Ints:
    return data.records.position[sample_mask(data.records.size, most)]


def _batches(positions: Ints, preprocessing: Preprocessing) -> Iterator[Ints]:
    size = min(max(_VALUES_A_BATCH // math.prod(preprocessing.shape), 1), 128)
    return (positions[start : start + size] for start in range(0, len(positions), size))


def _score(predictor: Predictor, inputs: Floats, positions: Ints) -> Records:
    return Records.of(predictor, predictor.score(inputs), positions, np.full(len(positions), -1))
