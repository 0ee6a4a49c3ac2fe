"""How an image looks unlike the validation images, in words that an operator can act on.

1. `measure_pixels` gives a few numbers on its exposure, contrast, sharpness, noise and colour.
2. `PixelRanges` measures each from its median on the validation set, in units of the distance to
   its 5% or 95% quantile. A reason's strength combines a few of them.
3. `reason_names` lists the reasons that are strong enough.

Bundles store those ranges, so a change to a statistic needs a new bundle format.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple, Self, get_args

import numpy as np

from ..base.backbone import Bools, Floats, Ints, Normalisation
from ..base.choices import Reason

_PATCH = 4
# A grid of so many patches a side stands for a larger image, which bounds the cost.
_MOST_PATCHES = 16
# The variance that rounding to 8 bits adds. Less than that says nothing about the scene.
_ROUNDING = 1 / 255**2 / 12

REASONS: tuple[Reason, ...] = get_args(Reason)
# A strength above this is a reason: the image is past all but 5% of the validation images.
_EDGE = 1.0
# There a signal's surprise, −log 5%, is 3.
SURPRISE_A_STRENGTH = 3

_EDGE_SHARE = 0.05
# Where all validation images agree, as on a black background, a trace is still no reason.
_MIN_REACH = 0.04
_BLANK_CONTRAST = np.log(2 / 255)
_FLAT_GRAIN = np.log(0.4 / 255)  # hardly more than rounding to 8 bits leaves
_SLIGHT, _GRAIN_OF_NO_SURFACE = _EDGE / 2, 4 * _EDGE
_BRIGHTER, _NOISIER, _UNFAMILIAR = map(REASONS.index, ("brighter", "noisier", "unfamiliar_content"))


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


@dataclass(frozen=True)
class PixelRanges:
    """Each statistic's median on the validation set, and how far its usual values reach."""

    middle: Floats
    below: Floats
    above: Floats

    @classmethod
    def of(cls, statistics: Floats) -> Self:
        low, middle, high = np.quantile(statistics, [_EDGE_SHARE, 0.5, 1 - _EDGE_SHARE], axis=0)
        return cls(middle, *np.maximum([middle - low, high - middle], _MIN_REACH))

    def expected_shapes(self) -> dict[str, tuple[int, ...]]:
        return dict.fromkeys(("middle", "below", "above"), (len(PixelStatistics._fields),))

    def strengths(self, statistics: Floats) -> Floats:
        """(n, reasons): 0 is a typical image, and 1 the edge of the usual ones."""
        moved = self._moved(statistics)
        is_flat = PixelStatistics(*statistics.T).contrast < _BLANK_CONTRAST
        blank = is_flat & (moved.contrast < -_EDGE)
        # Highlights soon clip, so there the shadows tell more, or all levels rising together.
        together = (moved.highlights + moved.brightness + moved.shadows) / 2
        lifted = np.minimum(np.maximum(moved.shadows, together), 2 * moved.brightness)
        strengths: dict[Reason, Floats] = {
            # Haze too dims the highlights and lifts the shadows, so the whole must have moved.
            "darker": np.minimum(-moved.highlights, -2 * moved.brightness),
            "brighter": np.maximum(moved.brightness, lifted),
            "low_contrast": np.where(blank, 0, -moved.relative_contrast),
            "blurrier": np.where(blank, 0, -np.minimum(moved.edges, moved.detail)),
            "noisier": np.where(blank, 0, np.maximum(moved.grain, moved.detail)),
            "colour_shift": np.where(blank, 0, np.maximum(abs(moved.red), abs(moved.blue)) / 2),
            "blank": np.where(blank, -moved.contrast, 0),
            "unfamiliar_content": np.zeros(len(statistics)),
        }
        return np.array([strengths[reason] for reason in REASONS], np.float64).T

    def with_content(self, strengths: Floats, statistics: Floats, surprises: Floats) -> Floats:
        """Make `unfamiliar_content` the strongest where the pixels do not explain the score.

        The flag and the confidence read the `strengths` from before this step.
        """
        strongest = strengths.max(axis=1)
        if not (strongest > _EDGE).any():  # Then it is the only reason anyway.
            return strengths
        moved, first = self._moved(statistics), strengths.argmax(axis=1)
        # More light lifts the shadows too, or washes out the contrast. A drawing on white paper,
        # or a bold sign on black, does neither.
        backdrop = (
            (PixelStatistics(*statistics.T).grain < _FLAT_GRAIN)
            & (moved.shadows < moved.brightness)
            & (moved.contrast > -_SLIGHT)
        )
        # Noise adds to the finest detail most. Wood or cloth adds to every scale.
        surface = (moved.detail < _SLIGHT) & (moved.grain < _GRAIN_OF_NO_SURFACE)
        unexplained = ((first == _BRIGHTER) & backdrop) | ((first == _NOISIER) & surface)
        count = surprises.shape[1]
        if count > 1:  # A single signal may react to a real fault without measure.
            ranked = np.sort(surprises)  # np.median would double this method's time.
            median = (ranked[:, count // 2] + ranked[:, (count - 1) // 2]) / 2
            unexplained |= SURPRISE_A_STRENGTH * strongest < median
        unexplained &= strongest > _EDGE
        completed = strengths.copy()
        completed[unexplained, _UNFAMILIAR] = strongest[unexplained] + _EDGE
        return completed

    def _moved(self, statistics: Floats) -> PixelStatistics:
        offsets = statistics - self.middle
        return PixelStatistics(*(offsets / np.where(offsets < 0, self.below, self.above)).T)


def reason_mask(strengths: Floats) -> Bools:
    """For each image, which REASONS it gets if it is flagged."""
    reasons = strengths > _EDGE
    reasons[:, _UNFAMILIAR] |= ~reasons.any(axis=1)
    return reasons


def reason_names(strengths: Floats) -> list[Reason]:
    """One flagged image's reasons, the strongest first."""
    indices = reason_mask(strengths[None])[0].nonzero()[0].tolist()
    return [REASONS[index] for index in sorted(indices, key=strengths.item, reverse=True)]
