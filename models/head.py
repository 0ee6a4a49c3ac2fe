"""Everything after the backbone: label, probabilities, flag and set, for a batch of features."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .arrays import Activations, Bools, Floats, Ints
from .backbone import LastLayer
from .links import Predictive, class_logits, softmax
from .ood.flag import Flag
from .ood.signals import Evidence
from .sets import members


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


@dataclass(frozen=True)
class Head:
    layer: LastLayer
    decision_threshold: float | None
    predictive: Predictive
    flag: Flag
    set_thresholds: Floats  # (classes,)

    def score(self, activations: Activations) -> Scores:
        # An absurd input may overflow; that must spoil its own row only.
        with np.errstate(all="ignore"):
            evidence = gather_evidence(self.layer, self.predictive, activations)
            predicted = decide(evidence.logits, self.decision_threshold)
            verdict = self.flag.judge(evidence, predicted)
            probabilities = evidence.probabilities
            return Scores(
                finite=np.isfinite(verdict.score + evidence.variance + probabilities.sum(axis=1)),
                logits=evidence.logits,
                class_index=predicted,
                probabilities=probabilities,
                map_confidence=softmax(evidence.logits)[np.arange(len(predicted)), predicted],
                logit_std=np.sqrt(evidence.variance),
                in_set=members(probabilities, predicted, self.set_thresholds),
                ood_score=verdict.score,
                ood_p_value=verdict.p_value,
                ood_surprises=verdict.surprises,
            )


def gather_evidence(layer: LastLayer, predictive: Predictive, activations: Activations) -> Evidence:
    features = activations.features
    logits = layer.logits(features)
    variance = predictive.variance(features)
    probabilities = predictive.probabilities(features, logits, variance)
    return Evidence(activations, logits, variance, probabilities)


def decide(logits: Floats, threshold: float | None) -> Ints:
    """The deployed network's own label: argmax, or a threshold on class 1's plain probability."""
    if threshold is None:
        return class_logits(logits).argmax(axis=1)
    return (softmax(logits)[:, 1] > threshold).astype(np.int64)
