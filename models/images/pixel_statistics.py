"""A few numbers on how an image looks: its exposure, contrast, sharpness, noise and colour.

Bundles store their usual values, so a change to any of them needs a new bundle format.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ..base.backbone import Floats, Ints, Normalisation

_PATCH = 4
# A grid of so many patches a side stands for a larger image, which bounds the cost.
_MOST_PATCHES = 16
# The variance that rounding to 8 bits adds. Less than that says nothing about the scene.
_ROUNDING = 1 / 255**2 / 12


class PixelStatistics(NamedTuple):
    """The columns of what `measure_pixels` gives. All but `shadows` are logarithms."""

    highlights: Floats
    brightness: Floats
    shadows: Floats
    contrast: Floats  # the standard deviation of the grey level
    relative_contrast: Floats  # that against the highlights, which dim light leaves as it is
    edges: Floats  # local against overall contrast, in the direction that has least
    detail: Floats  # fine against coarse local contrast
    grain: Floats  # the finest variation, in the smoothest parts
    red: Floats  # the first channel's mean against the second's
    blue: Floats  # the last channel's


def measure_pixels(
    inputs: Floats, mean: Sequence[float], std: Sequence[float], pad: Sequence[float] | None = None
) -> Floats:
    """(n, statistics) for the network's normalised inputs, NCHW, without their bars of `pad`."""
    if pad is not None:
        level, step = np.subtract(pad, mean) / std, 1 / 255 / np.array(std)
        pictures = (_between_bars(image, level, step / 2) for image in inputs)
        return np.concatenate([measure_pixels(each[None], mean, std) for each in pictures])
    count, channels, height, width = inputs.shape
    patches = inputs.reshape(count, channels, -1).take(_patch_places(height, width), axis=2)
    return _measure_patches(patches, mean, std)


def measure_levels(levels: np.ndarray, normalisation: Normalisation) -> Floats:
    """The same numbers for uint8 NHWC, of which only the patches are normalised."""
    count, height, width, channels = levels.shape
    patches = levels.reshape(count, -1, channels).take(_patch_places(height, width), axis=1)
    return _measure_patches(normalisation.apply(patches), normalisation.mean, normalisation.std)


def _measure_patches(patches: Floats, mean: Sequence[float], std: Sequence[float]) -> Floats:
    count, channels, places, _ = patches.shape
    with np.errstate(all="ignore"):
        patches *= np.array(std, np.float32)[:, None, None]
        patches += np.array(mean, np.float32)[:, None, None]
        colours = np.log(np.abs(patches.reshape(count, channels, -1).mean(axis=2)) + 0.02)
        spectra = patches.mean(axis=1) @ _COSINES
        bands = np.square(spectra) @ _BANDS  # (n, patches, bands)
        across, down, fine, _, local = bands.mean(axis=1).T
        levels = np.sort(spectra[:, :, 0] / _PATCH, axis=1)
        variance = levels.var(axis=1) + local + _ROUNDING
        smoothest = np.sort(bands[:, :, 3], axis=1)[:, places // 4]
        extreme = places // 50
        highlights = np.log(np.abs(levels[:, -1 - extreme]) + 0.02)
        contrast = np.log(variance) / 2
        columns = PixelStatistics(
            highlights=highlights,
            brightness=np.log(np.abs(levels.mean(axis=1)) + 0.02),
            shadows=levels[:, extreme],
            contrast=contrast,
            relative_contrast=contrast - highlights,
            edges=np.log((np.minimum(across, down) + _ROUNDING) / variance) / 2,
            detail=np.log((fine + _ROUNDING) / (across + down + 100 * _ROUNDING)) / 2,
            grain=np.log(smoothest + _ROUNDING) / 2,
            red=colours[:, 0] - colours[:, channels // 2],
            blue=colours[:, -1] - colours[:, channels // 2],
        )
    return np.array(columns, np.float32).T


def _between_bars(image: Floats, level: Floats, tolerance: Floats) -> Floats:
    """A letterbox has two bars of equal width, across or down. A picture may be all one bar."""
    scene = np.abs(image - level[:, None, None]) > tolerance[:, None, None]
    lines = (np.count_nonzero(scene, axis=(0, along)) > 0 for along in (2, 1))
    top, left = (min(used.argmax(), np.flip(used).argmax()) for used in lines)
    _, height, width = image.shape
    # An odd margin leaves one more line of the bar on one side.
    if top > left:
        return image[:, min(top + 1, (height - 1) // 2) : max(height - top - 1, height // 2 + 1)]
    if left:
        return image[..., min(left + 1, (width - 1) // 2) : max(width - left - 1, width // 2 + 1)]
    return image


@lru_cache(64)
def _patch_places(height: int, width: int) -> Ints:
    """(patches, 16): where in a flat plane each patch's pixels lie."""

    def along(length: int) -> Ints:
        count = min(max(length // _PATCH, 1), _MOST_PATCHES)
        starts = np.arange(count) * max(length - _PATCH, 0) // max(count - 1, 1)
        return np.minimum(starts[:, None] + np.arange(_PATCH), length - 1)

    places = width * along(height)[:, None, :, None] + along(width)[None, :, None, :]
    return places.reshape(-1, _PATCH**2)


def _cosines() -> Floats:
    """The orthonormal two-dimensional cosine transform of a flat patch."""
    waves = np.cos(np.pi * np.outer(np.arange(_PATCH) + 0.5, np.arange(_PATCH)) / _PATCH)
    waves /= np.linalg.norm(waves, axis=0)
    return np.kron(waves, waves).astype(np.float32)


def _bands() -> Floats:
    """Averages over frequencies: coarse across, coarse down, fine, finest, and all but the mean."""
    down, across = np.divmod(np.arange(_PATCH**2), _PATCH)
    both = down + across
    masks = [(both == 1) & (across == 1), (both == 1) & (down == 1), both >= 3, both >= 4, both > 0]
    bands = np.column_stack(masks).astype(np.float32)
    return bands / np.append(bands.sum(axis=0)[:-1], np.float32(_PATCH**2))


_COSINES, _BANDS = _cosines(), _bands()
