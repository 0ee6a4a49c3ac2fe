"""The accuracy of unlabelled traffic, estimated from how far its confidence has fallen.

All that it needs of the traffic is a count and a sum, which add up over windows and replicas.
docker/prometheus/rules.yml states `estimate` in PromQL, and a test holds the two equal.
"""

import math

from pydantic import BaseModel, ConfigDict
from typing_extensions import TypedDict  # pydantic needs this one before Python 3.12

FEWEST_IMAGES = 30


class Estimate(TypedDict):
    """The share of labels that are right, and an interval around it."""

    value: float
    low: float
    high: float


class AccuracyEstimator(BaseModel):
    """A straight line in the mean squared confidence, through the validation set's own point.

    Squared, because a change that costs accuracy shows first among the confident answers.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    accuracy: float  # on the validation set
    squared_confidence: float  # its mean there
    slope: float
    # The squared half-width of the interval: where nothing has fallen, and more for each unit of
    # accuracy that has.
    base_spread: float
    spread_slope: float

    def estimate(self, images: int, squared_confidence_sum: float) -> Estimate | None:
        if images < FEWEST_IMAGES:
            return None
        fall = self.slope * (self.squared_confidence - squared_confidence_sum / images)
        value = min(max(self.accuracy - fall, 0.0), 1.0)
        sampling = 4 * value * (1 - value) / images
        margin = math.sqrt(self.base_spread + self.spread_slope * abs(fall) + sampling)
        return {"value": value, "low": max(value - margin, 0.0), "high": min(value + margin, 1.0)}


def describe(estimate: Estimate) -> str:
    return "about {value:.0%} ({low:.0%} to {high:.0%})".format(**estimate)
