"""How an image looks unlike the validation images, in words that an operator can act on."""

from dataclasses import dataclass
from typing import Self, get_args

import numpy as np

from ...base.arrays import Bools, Floats
from ...base.choices import Reason
from ...images.pixel_statistics import PixelStatistics

REASONS: tuple[Reason, ...] = get_args(Reason)
# A strength above this is a reason: the image is past all but 5% of the validation images.
EDGE = 1.0

_EDGE_SHARE = 0.05
# Where all validation images agree, as on a black background, a trace is still no reason.
_LEAST_REACH = 0.04
_BLANK_CONTRAST = np.log(2 / 255)


@dataclass(frozen=True)
class UsualPixels:
    """Each statistic's median on the validation set, and how far its usual values reach."""

    middle: Floats
    below: Floats
    above: Floats

    @classmethod
    def of(cls, statistics: Floats) -> Self:
        low, middle, high = np.quantile(statistics, [_EDGE_SHARE, 0.5, 1 - _EDGE_SHARE], axis=0)
        return cls(middle, *np.maximum([middle - low, high - middle], _LEAST_REACH))

    def expected_shapes(self) -> dict[str, tuple[int, ...]]:
        return dict.fromkeys(("middle", "below", "above"), (len(PixelStatistics._fields),))

    def strengths(self, statistics: Floats) -> Floats:
        """(n, reasons): 0 is a typical image, and 1 the edge of the usual ones."""
        offsets = statistics - self.middle
        moved = PixelStatistics(*(offsets / np.where(offsets < 0, self.below, self.above)).T)
        is_flat = PixelStatistics(*statistics.T).contrast < _BLANK_CONTRAST
        blank = is_flat & (moved.contrast < -EDGE)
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


def reason_mask(strengths: Floats) -> Bools:
    """For each image, which REASONS it gets if it is flagged."""
    reasons = strengths > EDGE
    reasons[:, REASONS.index("unfamiliar_content")] = ~reasons.any(axis=1)
    return reasons


def reason_names(strengths: Floats) -> list[Reason]:
    """One flagged image's reasons, the strongest first."""
    indices = reason_mask(strengths[None])[0].nonzero()[0].tolist()
    return [REASONS[index] for index in sorted(indices, key=strengths.item, reverse=True)]
