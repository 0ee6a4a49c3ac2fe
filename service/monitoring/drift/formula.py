"""The most flags that in-distribution traffic explains.

docker/prometheus/rules.yml states `flag_limit` in PromQL, and a test holds the two equal.
A clean day may raise a false alert in three ways, with chances of 2%, 2% and 1%:
an unlucky calibration set, an unlucky window of all traffic, and one of a single source.
"""

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import betaincinv

from ....models.base.arrays import Floats, Ints
from ....models.head.ood.conformal import flagged_ranks

WINDOW_SECONDS = 300

_CALIBRATION_QUANTILE = 0.98
# A normal variable passes its root with a chance of 0.02 / 1440: 2% a day, at one look a minute.
_Z_SQUARED = 17.57


def rate_bound(group_sizes: Ints, rate: float) -> float:
    """A high quantile of the real false-flag rate, over draws of the calibration set.

    A group's n scores cut its images into n + 1 equally likely cells, and the flag takes the top
    ones. All groups' cells together follow a Dirichlet law, so the flagged share follows a Beta
    law. Ties can only lower that share.
    """
    cells = (group_sizes + 1).tolist()
    flagged = sum(flagged_ranks(each - 1, rate) for each in cells)
    # Small groups round the rate down, but the rate that the user chose is never drift.
    return max(rate, float(betaincinv(flagged, sum(cells) - flagged, _CALIBRATION_QUANTILE)))


def source_shares(sources: int) -> int:
    """Sources divide among themselves half the budget that all traffic together has."""
    return 2 * sources


def flag_limit(images: ArrayLike, bound: float, *, burst: float = 1, shares: int = 1) -> Floats:
    """More flags than this are drift, with a chance of 0.02 / 1440 / `shares` of being wrong.

    The Cornish–Fisher quantile of Binomial(images, bound), with a continuity correction, where
    each run of `burst` images counts as one draw. It errs on the high side.
    """
    images = np.asarray(images, np.float64)
    z_squared = _Z_SQUARED + 2 * np.log(shares)
    spread = np.sqrt(z_squared * burst * images * bound * (1 - bound))
    skew = (z_squared - 1) * max(1 - 2 * bound, 0) / 6
    return np.minimum(images * bound + spread + burst * (skew + 0.5), images)
