"""Marks each change as worse, better or within noise.

Two equally good versions differ for two reasons. The test images are a sample, which `paired`
measures. So are the validation images: a fit on others moves every threshold, and with enough test
images a paired test alone would call each such refit worse in something.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Literal, NamedTuple

import numpy as np
from scipy.special import bdtrc, ndtri

from ..bundle.manifest import Manifest
from .paired import Difference

Verdict = Literal["worse", "better", "within_noise"]
VERDICTS: tuple[Verdict, ...] = ("worse", "better", "within_noise")
WORSE, BETTER, WITHIN_NOISE = VERDICTS

# That any figure of an equally good version is called worse: of the whole, and of its parts.
_RISKS = {"whole": 0.05, "source": 0.01, "class": 0.01}
# A fit on fewer images is noisier still, but that must not excuse a bad bundle.
_FEWEST_VALIDATION_IMAGES = 200


class Figure(NamedTuple):
    title: str  # {} stands for an unusual set or a class
    format: str
    higher_is_better: bool
    # At a value of the figure: its standard deviation over fits on n validation images, times √n.
    # None for a share that no calibration moves, which gets McNemar's exact test.
    spread: Callable[[float], float] | None
    least_noise: float = 0.005


def _binomial(times: float) -> Callable[[float], float]:
    # `abs` extends it to set sizes, which are at least 1 and steady there.
    return lambda value: times * math.sqrt(abs(value * (1 - value)))


def _loss_spread(value: float) -> float:
    # Rounding can take a perfect bundle's loss just below 0.
    return 0.2 * math.sqrt(abs(value))


# The most important first. A threshold is a quantile of the validation set, so the false-flag rate
# and the coverage are binomial. The other spreads are rules of thumb: see docs/evaluate.md.
FIGURES = {
    "has_class": Figure("the class {}", ".0f", True, None),
    "decides": Figure("the decision to accept or review", ".0f", True, None),
    "accuracy": Figure("accuracy", ".1%", True, None, least_noise=0),
    "flagged": Figure("detection of {}", ".1%", True, _binomial(2)),
    "recall": Figure("accuracy on {}", ".1%", True, None, least_noise=0.05),
    "false_flag_rate": Figure("false-flag rate", ".1%", False, _binomial(1)),
    "ece": Figure("ECE", ".3f", False, lambda _: 0.15),
    "nll": Figure("NLL", ".3f", False, _loss_spread),
    "brier": Figure("Brier score", ".3f", False, _loss_spread),
    "confidence_brier": Figure("Brier score of the confidence", ".3f", False, _loss_spread),
    "accepted_errors": Figure("error rate of accepted images", ".1%", False, _binomial(1)),
    "accepted": Figure("share accepted", ".1%", True, _binomial(2)),
    "class_accepted": Figure("share of {} accepted", ".1%", True, _binomial(4)),
    "coverage": Figure("set coverage", ".1%", True, _binomial(1)),
    "mean_set_size": Figure("set size", ".2f", False, _binomial(2.5), least_noise=0.02),
    "auroc": Figure("AUROC on {}", ".3f", True, lambda _: 0.12),
    "unusual_accepted": Figure("share of {} accepted", ".1%", False, _binomial(3)),
    "mmc": Figure("confidence on {}", ".1%", False, _binomial(2), least_noise=0.05),
}
_IMPORTANCE = {name: place for place, name in enumerate(FIGURES)}


class Subject(NamedTuple):
    """The images that a figure is of. With nothing set, all the data."""

    source: str | None = None
    class_name: str | None = None
    set: str | None = None  # of unusual images
    built_in: bool = False


class Change(NamedTuple):
    figure: str
    difference: Difference
    refit: float  # see `refit_variance`
    subject: Subject = Subject()
    budget: float | None = None  # for `accepted_errors`


class Finding(NamedTuple):
    figure: str
    subject: Subject
    images: int
    old: float
    new: float
    noise: float  # the largest change that is no finding
    verdict: Verdict

    @property
    def gain(self) -> float:
        return (self.new - self.old) * (1 if FIGURES[self.figure].higher_is_better else -1)

    @property
    def title(self) -> str:
        source, class_name, name, built_in = self.subject
        name = f"built-in {name}" if built_in else name or repr(class_name)
        title = FIGURES[self.figure].title.format(name)
        if source is None:
            return title
        return f"{title} for the source {source!r}" if source else f"{title} with no source"

    @property
    def phrase(self) -> str:
        if not self.images:
            return f"{self.title} is gone"
        form, verb = FIGURES[self.figure].format, "rose" if self.new > self.old else "fell"
        return f"{self.title} {verb} from {self.old:{form}} to {self.new:{form}}"


def refit_variance(old: Manifest, new: Manifest) -> float:
    """1/n of each validation set, summed. It is 0 if only the user's settings tell them apart."""
    # The network's own figures are equal only for the same network on the same images.
    if old.validation.before == new.validation.before and old.settings != new.settings:
        return 0.0
    return sum(1 / max(each.validation.images, _FEWEST_VALIDATION_IMAGES) for each in (old, new))


def judge(changes: Iterable[Change]) -> list[Finding]:
    """By Bonferroni's rule. In each scope, accuracy keeps half of the risk to itself."""
    families = defaultdict[tuple[str, bool], list[Change]](list)
    for change in changes:
        source, class_name, *_ = change.subject
        scope = "class" if class_name is not None else "whole" if source is None else "source"
        families[scope, FIGURES[change.figure].spread is None].append(change)
    findings = []
    for (scope, is_exact), family in families.items():
        risk = _RISKS[scope] / 2
        risk /= _able_to_fail(family, risk) if is_exact else len(family)
        findings += [_finding(change, risk) for change in family]
    return findings


def worst_first(findings: Iterable[Finding]) -> list[Finding]:
    def order(each: Finding) -> tuple[int, int, bool, bool, float]:
        subject, place = each.subject, VERDICTS.index(each.verdict)
        is_part = subject.source is not None
        return place, _IMPORTANCE[each.figure], subject.built_in, is_part, -abs(each.gain)

    return sorted(findings, key=order)


def is_too_many(count: int, trials: int, chance: float, risk: float) -> bool:
    return count > 0 and bool(bdtrc(count - 1, trials, chance) < risk)


def _finding(change: Change, risk: float) -> Finding:
    figure, (old, new, error, one_image, images) = FIGURES[change.figure], change.difference
    if figure.spread is None:
        differing = _differing(change)
        noise = (2 * _most_by_chance(differing, 0.5, risk) - differing) / images
    else:
        from_refit = figure.spread((old + new) / 2) * math.sqrt(change.refit)
        noise = -float(ndtri(risk)) * math.hypot(error, from_refit) + one_image
    if change.budget is not None and new > old:
        # Errors within the budget are the price of accepting more.
        within_budget = _most_by_chance(images, change.budget, risk) / images - old
        noise = max(within_budget, noise if old > change.budget else 0)
    noise = max(noise, figure.least_noise)
    found = Finding(change.figure, change.subject, images, old, new, noise, WITHIN_NOISE)
    if abs(found.gain) <= noise + 1e-12:
        return found
    return found._replace(verdict=BETTER if found.gain > 0 else WORSE)


def _differing(change: Change) -> int:
    return round((change.difference.error * change.difference.images) ** 2)


def _able_to_fail(family: Sequence[Change], risk: float) -> int:
    """Tarone's rule: a class on which few answers differ can never fail, so it takes no risk."""
    smallest = np.sort([0.5 ** _differing(change) for change in family])
    return next(k for k in range(1, len(family) + 1) if smallest.searchsorted(risk / k) <= k)


def _most_by_chance(trials: int, chance: float, risk: float) -> int:
    """The largest binomial count that is not too many."""
    low, high = 0, trials
    while low < high:
        middle = (low + high + 1) // 2
        is_over = is_too_many(middle, trials, chance, risk)
        low, high = (low, middle - 1) if is_over else (middle, high)
    return low
