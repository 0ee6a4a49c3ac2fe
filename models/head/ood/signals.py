"""Measures of how unusual an image is. Each grows as the image gets stranger."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ...base.arrays import Activations, Floats
from ...base.backbone import LastLayer
from ...base.choices import Signal
from ..links import class_logits
from .gaussian import Gaussians

_TINY = 1e-20


class Evidence(NamedTuple):
    """What is known about n images before the flag is computed."""

    activations: Activations
    logits: Floats
    variance: Floats
    probabilities: Floats  # before moderation, which reads the signals
    reason_strengths: Floats | None = None


@dataclass(frozen=True)
class Signals:
    layer: LastLayer
    mean_features: Floats
    features: Gaussians | None  # of unit-length features, one a class
    stages: Gaussians | None
    background: Gaussians | None = None  # of unit-length features, whatever their class

    def measure(self, names: Sequence[Signal], evidence: Evidence) -> Floats:
        """(n, len(names)), in float64."""
        columns = [getattr(self, f"_{name}")(evidence) for name in names]
        return np.column_stack(columns).astype(np.float64)

    def _confidence(self, evidence: Evidence) -> Floats:
        """The paper's score, as log-odds so that confidences near 1 do not tie."""
        ranked = np.partition(evidence.probabilities, -1, axis=1)
        return np.log(ranked[:, :-1].sum(axis=1) + 1e-300) - np.log(ranked[:, -1])

    def _logit(self, evidence: Evidence) -> Floats:
        """The top logit's lead over the mean of all."""
        logits = class_logits(evidence.logits)
        return logits.mean(axis=1) - logits.max(axis=1)

    def _snr(self, evidence: Evidence) -> Floats:
        """That lead in posterior standard deviations, which no scaling of the input can raise."""
        return self._logit(evidence) / np.sqrt(evidence.variance + _TINY)

    def _boundary(self, evidence: Evidence) -> Floats:
        """fDBD: the mean distance to the decision boundaries, over that to the mean feature."""
        logits = class_logits(evidence.logits)
        gaps = logits.max(axis=1, keepdims=True) - logits
        distances = (gaps * self._inverse_weight_gaps[logits.argmax(axis=1)]).sum(axis=1)
        radius = np.linalg.norm(evidence.activations.features - self.mean_features, axis=1)
        return -distances / (logits.shape[1] - 1) / (radius + _TINY)

    def _mahalanobis(self, evidence: Evidence) -> Floats:
        assert self.features is not None
        nearest = class_logits(evidence.logits).argmax(axis=1)
        return self.features.distances(unit_length(evidence.activations.features), nearest)

    def _relative_mahalanobis(self, evidence: Evidence) -> Floats:
        """That distance over the one to all features: what no class explains in particular."""
        assert self.background is not None
        overall = self.background.distances(unit_length(evidence.activations.features))
        return self._mahalanobis(evidence) / (overall + _TINY)

    def _pixels(self, evidence: Evidence) -> Floats:
        """How far exposure, contrast, sharpness, noise or colour are from their usual range."""
        assert evidence.reason_strengths is not None
        return evidence.reason_strengths.max(axis=1)

    def _stages(self, evidence: Evidence) -> Floats:
        assert self.stages is not None
        return self.stages.distances(evidence.activations.stages[:, :-1])

    def _peak(self, evidence: Evidence) -> Floats:
        """A known object excites some spot of the last feature maps; other pictures do less."""
        return -evidence.activations.stages[:, -1]

    @cached_property
    def _inverse_weight_gaps(self) -> Floats:
        """1 / ‖wᵢ − wⱼ‖, and 0 where two rows are the same."""
        weight = class_logits(self.layer.weight.T.astype(np.float64)).T
        norms = np.square(weight).sum(axis=1)
        squared = norms[:, None] + norms - 2 * weight @ weight.T
        squared[squared <= 1e-12 * norms.max()] = np.inf
        return (1 / np.sqrt(squared)).astype(np.float32)


def unit_length(points: Floats) -> Floats:
    return points / (np.linalg.norm(points, axis=1, keepdims=True) + _TINY)
