"""The accuracy of unlabelled traffic, estimated from its confidence and its predicted classes.

Accuracy is regressed on the fall in confidence, as in Guillory et al. (2021), Predicting with
confidence on unseen distributions, and on how far the predictions crowd into a few classes.

All that it needs of the traffic is counts and a sum, which add up over windows and replicas.
docker/prometheus/rules.yml states `estimate` in PromQL, and a test holds the two equal.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pydantic import BaseModel, ConfigDict
from typing_extensions import TypedDict  # pydantic needs this one before Python 3.12

FEWEST_IMAGES = 30
# With more classes, chance decides their shares among a few dozen copies, or in a short window.
MOST_CROWDING_CLASSES = 10
# Crowding counts up to so many times the fall in confidence. A mere change of class mix has none.
_CROWDING_LIMIT = 2
# Damage that the network does not notice only ever lowers the accuracy.
_REACH_BELOW = 2


class Estimate(TypedDict):
    """The share of labels that are right, and an interval around it."""

    value: float
    low: float
    high: float


class AccuracyEstimator(BaseModel):
    """Linear in the mean squared confidence and in `crowding`, through the validation set's point.

    Squared, because a change that costs accuracy shows first among the confident answers.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    accuracy: float  # on the validation set
    squared_confidence: float  # its mean there
    slope: float
    # The square of the interval's reach upwards: where nothing has fallen, and more for each unit
    # of accuracy or squared confidence that has.
    base_spread: float
    spread_slope: float
    class_shares: tuple[float, ...] = ()  # of the predictions there; none with many classes
    crowding_slope: float = 0.0

    def estimate(
        self, images: int, squared_confidence_sum: float, class_counts: Mapping[int, int]
    ) -> Estimate | None:
        """`class_counts` are by predicted index, and only their proportions matter."""
        if images < FEWEST_IMAGES:
            return None
        return self.terms(squared_confidence_sum / images, class_counts).estimate(images)

    def terms(self, squared_confidence: float, class_counts: Mapping[int, int]) -> "Terms":
        doubt = self.squared_confidence - squared_confidence
        crowded = crowding(self.class_shares, class_counts, doubt)
        fall = self.slope * doubt + self.crowding_slope * crowded
        miss = self.spread_slope * max(abs(fall), abs(doubt))
        return Terms(self.accuracy - fall, self.base_spread, miss)


class Terms(NamedTuple):
    """Those of several heads' traffic together are the mean of each head's, by its images."""

    accuracy: float
    base_spread: float
    miss: float

    def estimate(self, images: int) -> Estimate:
        value, miss = min(max(self.accuracy, 0.0), 1.0), self.miss
        sampling = self.base_spread + 4 * value * (1 - value) / images
        below, above = math.sqrt(sampling + _REACH_BELOW**2 * miss), math.sqrt(sampling + miss)
        return {"value": value, "low": max(value - below, 0.0), "high": min(value + above, 1.0)}


def crowding(expected_shares: Sequence[float], counts: Mapping[int, int], doubt: float) -> float:
    """The share of predictions that have moved to other classes, as far as `doubt` bears it out.

    A network that loses its footing sends many images to a few classes, often with confidence.
    `doubt` is the fall in the mean squared confidence.
    """
    total = max(sum(counts.values()), 1)
    moved = sum(
        max(counts.get(at, 0) / total - share, 0) for at, share in enumerate(expected_shares)
    )
    return min(moved, _CROWDING_LIMIT * max(doubt, 0))


def describe(estimate: Estimate) -> str:
    return "about {value:.0%} ({low:.0%} to {high:.0%})".format(**estimate)
