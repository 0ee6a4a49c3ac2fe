"""How far two equally good bundles may differ in a figure.

There are two causes. The test images are a sample, which `paired` measures. So are the validation
images: a fit on others moves every threshold, and with enough test images a paired test alone
would call each such refit worse in something.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from scipy.special import ndtri

from ...models.bundle.manifest import Manifest
from .paired import Difference

# That any figure of an equally good bundle is called worse.
_RISK = 0.05
# A fit on fewer images is noisier still, but that must not excuse a bad bundle.
_FEWEST_VALIDATION_IMAGES = 200


class Figure(NamedTuple):
    title: str  # {} stands for an unusual set
    format: str
    higher_is_better: bool
    # At a value of the figure: its standard deviation over fits on n validation images, times √n.
    spread: Callable[[float], float]
    least_noise: float = 0.005


def _binomial(times: float) -> Callable[[float], float]:
    # `abs` extends it to set sizes, which are at least 1 and steady there.
    return lambda value: times * math.sqrt(abs(value * (1 - value)))


def _loss_spread(value: float) -> float:
    # Rounding can take a perfect bundle's loss just below 0.
    return 0.2 * math.sqrt(abs(value))


# The most important first. A threshold is a quantile of the validation set, so the false-flag rate
# and the coverage are binomial. The other spreads are rounded from refits: see docs/evaluate.md.
FIGURES = {
    "accuracy": Figure("accuracy", ".1%", True, lambda _: 0, least_noise=0),
    "flagged": Figure("detection of {}", ".1%", True, _binomial(2)),
    "false_flag_rate": Figure("false-flag rate", ".1%", False, _binomial(1)),
    "ece": Figure("ECE", ".3f", False, lambda _: 0.15),
    "nll": Figure("NLL", ".3f", False, _loss_spread),
    "brier": Figure("Brier score", ".3f", False, _loss_spread),
    "accepted_errors": Figure("error rate of accepted images", ".1%", False, _binomial(1)),
    "accepted": Figure("share accepted", ".1%", True, _binomial(2)),
    "coverage": Figure("set coverage", ".1%", True, _binomial(1)),
    "mean_set_size": Figure("set size", ".2f", False, _binomial(2.5), least_noise=0.02),
    "auroc": Figure("AUROC on {}", ".3f", True, lambda _: 0.12),
    "unusual_accepted": Figure("share of {} accepted", ".1%", False, _binomial(3)),
    "mmc": Figure("confidence on {}", ".1%", False, _binomial(2), least_noise=0.05),
}


def refit_variance(old: Manifest, new: Manifest) -> float:
    """1/n of each validation set, summed. It is 0 if only the user's settings tell them apart."""
    # The network's own figures are equal only for the same network on the same images.
    if old.validation.before == new.validation.before and old.settings != new.settings:
        return 0.0
    return sum(1 / max(each.validation.images, _FEWEST_VALIDATION_IMAGES) for each in (old, new))


def noise(name: str, difference: Difference, refit: float, comparisons: int) -> float:
    """The largest change that is no finding, as one of `comparisons`."""
    figure = FIGURES[name]
    # Bonferroni's rule, weighted: accuracy matters most, and keeps half of the risk to itself.
    risk = _RISK / 2 if name == "accuracy" else _RISK / 2 / comparisons
    from_refit = figure.spread((difference.old + difference.new) / 2) * math.sqrt(refit)
    deviation = math.hypot(difference.error, from_refit)
    return max(-float(ndtri(risk)) * deviation + difference.one_image, figure.least_noise)
