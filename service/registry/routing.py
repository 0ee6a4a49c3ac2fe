"""Which version answers a request, and which one scores it too, for comparison."""

import random
from typing import Literal, NamedTuple

from ...models.head.ood.conformal import is_flagged
from ...models.predictor import Predictor

# Only live traffic can start an alert. "pinned" names a version that is not the serving one, and
TRIAL_HEADER = "X-Laplace-Serve-Trial"  # The try-it page and /docs send it, for "trial" traffic.
Traffic = Literal["live", "pinned", "trial", "job", "shadow"]


class Route(NamedTuple):
    predictor: Predictor  # the one that answers
    traffic: Traffic = "live"
    shadow: Predictor | None = None
    is_canary: bool = False  # whether the candidate answers, and the serving version is the shadow

    @property
    def usual(self) -> Predictor:
        """The one that answers with no canary. A request is checked against it."""
        return self.shadow if self.is_canary and self.shadow else self.predictor

    def suited_to(
        self, false_flag_rate: float | None, source: str, *, has_pixels: bool = False
    ) -> "Route":
        """Without the candidate, if that would refuse the request or misread it."""
        if self.shadow is None:
            return self
        candidate = self.predictor if self.is_canary else self.shadow
        least_rate = candidate.for_source(source).head.flag.reference.smallest_rate
        refuses = false_flag_rate is not None and not is_flagged(least_rate, false_flag_rate)
        misreads = has_pixels and candidate.preprocessing != self.usual.preprocessing
        return Route(self.usual, self.traffic) if refuses or misreads else self


class Offer(NamedTuple):
    """What a model's name and a version stand for, until the repository changes."""

    predictor: Predictor
    is_pinned: bool = False
    candidate: Predictor | None = None
    share: float = 0

    def route(self, *, is_trial: bool = False) -> Route:
        """For one request."""
        if is_trial or self.is_pinned:
            return Route(self.predictor, "trial" if is_trial else "pinned")
        if self.candidate and random.random() < self.share:
            return Route(self.candidate, "live", self.predictor, is_canary=True)
        return Route(self.predictor, "live", self.candidate)
