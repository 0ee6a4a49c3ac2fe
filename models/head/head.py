"""Everything after the backbone: label, probabilities, flag, prediction set and decision.

`Head.score` is the path of a batch. A prediction set is split-conformal: it holds the label, and
every class whose probability reaches a quantile of the held-out true classes' probabilities.

Sadinle, Lei and Wasserman (2019), Least ambiguous set-valued classifiers with bounded error levels.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from ..base.backbone import Activations, Bools, Floats, Ints, LastLayer
from ..images.reasons import REASONS, PixelRanges
from .flag import Evidence, Flag, Projections, is_flagged
from .guard import ChangeTest
from .laplace import Moderation, Predictive, class_logits, softmax, unusualness
from .update import Model, Trial, Update

# The threshold where no promise can be made. No confidence reaches it.
NEVER = 2.0

# Above any probability: the label alone already gives the coverage.
_LABEL_ONLY = 2.0
_ROUNDING = 1e-6


@dataclass(frozen=True)
class Acceptance:
    threshold: float
    false_flag_rate: float

    def accepts(self, confidence: Floats, p_values: Floats) -> Bools:
        return (confidence >= self.threshold) & ~is_flagged(p_values, self.false_flag_rate)


@dataclass(frozen=True)
class Budgets:
    """What each of a few values of --max-error gives on the validation set."""

    errors: Floats
    thresholds: Floats
    shares: Floats  # of the images that are accepted


class Scores(NamedTuple):
    """A row an image. Rows that are not `finite` mean nothing and must not be reported."""

    finite: Bools
    logits: Floats  # (n, logits): the network's own
    class_index: Ints
    probabilities: Floats  # (n, classes)
    map_confidence: Floats
    logit_std: Floats
    in_set: Bools  # (n, classes)
    ood_score: Floats
    ood_p_value: Floats
    ood_surprises: Floats  # (n, signals)
    reason_strengths: Floats  # (n, reasons)
    accepted: Bools  # none, without an `Acceptance`
    activations: Activations  # what they were computed from, as is the next
    pixel_statistics: Floats | None


@dataclass(frozen=True)
class Head:
    layer: LastLayer
    decision_threshold: float | None
    predictive: Predictive
    flag: Flag
    set_thresholds: Floats  # (classes,)
    coverage: float = 0.0  # the probability up to which moderation widens a set
    pixel_ranges: PixelRanges | None = None
    moderation: Moderation | None = None
    acceptance: Acceptance | None = None
    rank_offsets: Floats | None = None  # (classes,), for the guard; from bundle format 3 on
    budgets: Budgets | None = None  # early bundles have none
    update: Update | None = None
    before_update: Model | None = None
    taught: Floats | None = None  # the pixel statistics of the images that taught the update
    trial: Trial | None = None

    @property
    def model(self) -> Model:
        return Model(self.layer, self.predictive.posterior, self.flag.signals)

    @property
    def fit(self) -> Model:
        """What the fit set gave. All heads of a bundle share it."""
        return self.before_update or self.model

    def with_model(self, model: Model) -> Self:
        """The same calibration, on a model of the same shape."""
        return replace(
            self,
            layer=model.layer,
            predictive=self.predictive.on(model.posterior),
            flag=replace(self.flag, signals=model.signals),
        )

    @cached_property
    def change_test(self) -> ChangeTest:
        return ChangeTest(self.flag.reference, self.rank_offsets)

    def score(
        self,
        activations: Activations,
        pixel_statistics: Floats | None = None,
        terms: Floats | None = None,
        projections: Projections | None = None,
    ) -> Scores:
        """`pixel_statistics` are needed if the head has `pixel_ranges`.

        `terms` and `projections` are the products that all heads of a bundle share, if known.
        """
        # An absurd input may overflow; that must spoil its own row only.
        with np.errstate(all="ignore"):
            strengths = np.zeros((len(activations.features), len(REASONS)))
            if self.pixel_ranges is not None:
                assert pixel_statistics is not None
                strengths = self.pixel_ranges.strengths(pixel_statistics)
            evidence = gather_evidence(self.layer, self.predictive, activations, strengths, terms)
            if projections:
                evidence = evidence._replace(projections=projections)
            predicted = decide(evidence.logits, self.decision_threshold)
            ood = self.flag.judge(evidence, predicted)
            before = probabilities = evidence.probabilities
            in_set = members(before, predicted, self.set_thresholds)
            if self.moderation is not None:
                probabilities = self.moderation.apply(before, unusualness(ood.surprises, strengths))
                in_set = widened(in_set, before, probabilities, self.coverage)
            if self.pixel_ranges is not None and pixel_statistics is not None:
                strengths = self.pixel_ranges.with_content(
                    strengths, pixel_statistics, ood.surprises
                )
            labels = np.arange(len(predicted)), predicted
            accepted = np.zeros(len(predicted), bool)
            if self.acceptance is not None:
                accepted = self.acceptance.accepts(probabilities[labels], ood.p_value)
            return Scores(
                finite=np.isfinite(ood.score + evidence.variance + probabilities.sum(axis=1)),
                logits=evidence.logits,
                class_index=predicted,
                probabilities=probabilities,
                map_confidence=softmax(evidence.logits)[labels],
                logit_std=np.sqrt(evidence.variance),
                in_set=in_set,
                ood_score=ood.score,
                ood_p_value=ood.p_value,
                ood_surprises=ood.surprises,
                reason_strengths=strengths,
                accepted=accepted,
                activations=activations,
                pixel_statistics=pixel_statistics,
            )


def gather_evidence(
    layer: LastLayer,
    predictive: Predictive,
    activations: Activations,
    reason_strengths: Floats | None = None,
    terms: Floats | None = None,
) -> Evidence:
    features = layer.inputs(activations)
    logits = layer.logits(features)
    variance = predictive.variance(features, terms)
    probabilities = predictive.probabilities(features, logits, variance)
    return Evidence(activations, logits, variance, probabilities, reason_strengths)


def decide(logits: Floats, threshold: float | None) -> Ints:
    """The deployed network's own label: argmax, or a threshold on class 1's plain probability."""
    if threshold is None:
        return class_logits(logits).argmax(axis=1)
    return (softmax(logits)[:, 1] > threshold).astype(np.int64)


def set_thresholds(
    true_probabilities: Floats, truth: Ints, predicted: Ints, class_groups: Ints, coverage: float
) -> Floats:
    """For each class, the probability that it needs, from held-out images of its group."""
    needed = np.where(predicted == truth, _LABEL_ONLY, true_probabilities)
    groups = class_groups[truth]
    by_group = [_quantile(needed[groups == g], coverage) for g in range(class_groups.max() + 1)]
    return np.array(by_group)[class_groups]


def members(probabilities: Floats, predicted: Ints, thresholds: Floats) -> Bools:
    inside = probabilities >= thresholds
    inside[np.arange(len(inside)), predicted] = True
    return inside


def widened(inside: Bools, before: Floats, after: Floats, coverage: float) -> Bools:
    """Where moderation took probability out of a set, add the next classes to bring it back.

    Sets only grow, so the coverage still holds. They aim at a mass of `coverage` at most, and a
    class joins only if that brings its set nearer to the aim.
    """
    wanted = np.minimum((before * inside).sum(axis=1), coverage)
    missing = wanted - (after * inside).sum(axis=1)
    inside = inside.copy()
    for row in (missing > _ROUNDING).nonzero()[0].tolist():
        others = np.sort(after[row, ~inside[row]])[::-1]
        if count := int((others.cumsum() - others / 2).searchsorted(missing[row])):
            inside[row] |= after[row] >= others[count - 1]
    return inside


def _quantile(needed: Floats, coverage: float) -> float:
    rank = math.ceil((len(needed) + 1) * coverage - 1e-9)
    return 0.0 if rank > len(needed) else float(np.sort(needed)[len(needed) - rank])
