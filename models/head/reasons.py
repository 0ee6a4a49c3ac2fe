"""How an image looks unlike the validation images, in words that an operator can act on.

Each pixel statistic is measured from its median on the validation set, in units of the distance
to its 5% or 95% quantile. A reason combines a few of them.
"""

from dataclasses import dataclass
from typing import Self, get_args

import numpy as np

from ..base.backbone import Bools, Floats
from ..base.choices import Reason
from ..images.pixel_statistics import PixelStatistics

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
