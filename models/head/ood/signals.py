"""Measures of how unusual an image is. Each grows as the image gets stranger."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ...base.arrays import Activations, Floats, Ints
from ...base.backbone import LastLayer
from ...base.choices import Signal
from ..links import class_logits
from .gaussian import Gaussians

_TINY = 1e-20


class Projections(NamedTuple):
    """`Gaussians.project` of n images, for each of those of `Signals`."""

    features: Floats | None = None
    stages: Floats | None = None
    background: Floats | None = None

    def select(self, rows: Ints) -> "Projections":
        return Projections(*(None if each is None else each[rows] for each in self))


class Evidence(NamedTuple):
    """What is known about n images before the flag is computed."""

    activations: Activations
    logits: Floats
    variance: Floats
    probabilities: Floats  # before moderation, which reads the signals
    reason_strengths: Floats | None = None
    projections: Projections = Projections()  # where they are known already


@dataclass(frozen=True)
class Signals:
    layer: LastLayer
    mean_features: Floats
    features: Gaussians | None  # of unit-length features, one a class
    stages: Gaussians | None
    background: Gaussians | None = None  # of unit-length features, whatever their class

    def measure(self, names: Sequence[Signal], evidence: Evidence) -> Floats:
        """(n, len(names)), in float64."""
        batch = _BatchSignals(self, evidence)
        return np.column_stack([getattr(batch, name)() for name in names]).astype(np.float64)

    def project(self, activations: Activations) -> Projections:
        points = unit_length(activations.features)
        return Projections(
            self.features and self.features.project(points),
            self.stages and self.stages.project(activations.stages[:, :-1]),
            self.background and self.background.project(points),
        )

    @cached_property
    def inverse_weight_gaps(self) -> Floats:
        """1 / ‖wᵢ − wⱼ‖, and 0 where two rows are the same."""
        weight = class_logits(self.layer.weight.T.astype(np.float64)).T
        norms = np.square(weight).sum(axis=1)
        squared = norms[:, None] + norms - 2 * weight @ weight.T
        squared[squared <= 1e-12 * norms.max()] = np.inf
        return (1 / np.sqrt(squared)).astype(np.float32)


class _BatchSignals:
    """One batch, with a method for each signal."""

    def __init__(self, fitted: Signals, evidence: Evidence) -> None:
        self._fitted, self._evidence = fitted, evidence
        self._features, self._stages = evidence.activations
        self._logits, self._projected = class_logits(evidence.logits), evidence.projections
        # No cached_property: in Python 3.11 its lock would make all threads take turns.
        self._class_distances: Floats | None = None
        self._unit_features = unit_length(self._features)
        self._lead = self._logits.max(axis=1) - self._logits.mean(axis=1)

    def confidence(self) -> Floats:
        """The paper's score, as log-odds so that confidences near 1 do not tie."""
        ranked = np.partition(self._evidence.probabilities, -1, axis=1)
        return np.log(ranked[:, :-1].sum(axis=1) + 1e-300) - np.log(ranked[:, -1])

    def logit(self) -> Floats:
        """The top logit's lead over the mean of all."""
        return -self._lead

    def snr(self) -> Floats:
        """That lead in posterior standard deviations, which no scaling of the input can raise."""
        return self.logit() / np.sqrt(self._evidence.variance + _TINY)

    def boundary(self) -> Floats:
        """fDBD: the mean distance to the decision boundaries, over that to the mean feature."""
        logits = self._logits
        gaps = logits.max(axis=1, keepdims=True) - logits
        distances = (gaps * self._fitted.inverse_weight_gaps[logits.argmax(axis=1)]).sum(axis=1)
        radius = np.linalg.norm(self._features - self._fitted.mean_features, axis=1)
        return -distances / (logits.shape[1] - 1) / (radius + _TINY)

    def mahalanobis(self) -> Floats:
        assert self._fitted.features is not None
        if self._class_distances is None:
            points, nearest = self._unit_features, self._logits.argmax(axis=1)
            self._class_distances = self._fitted.features.distances(
                points, nearest, self._projected.features
            )
        return self._class_distances

    def relative_mahalanobis(self) -> Floats:
        """That distance over the one to all features: what no class explains in particular."""
        assert self._fitted.background is not None
        overall = self._fitted.background.distances(
            self._unit_features, 0, self._projected.background
        )
        return self.mahalanobis() / (overall + _TINY)

    def pixels(self) -> Floats:
        """How far exposure, contrast, sharpness, noise or colour are from their usual range."""
        assert self._evidence.reason_strengths is not None
        return self._evidence.reason_strengths.max(axis=1)

    def stages(self) -> Floats:
        assert self._fitted.stages is not None
        return self._fitted.stages.distances(self._stages[:, :-1], 0, self._projected.stages)

    def peak(self) -> Floats:
        """A known object excites some spot of the last feature maps; other pictures do less."""
        return -self._stages[:, -1]


def unit_length(points: Floats) -> Floats:
    return points / (np.linalg.norm(points, axis=1, keepdims=True) + _TINY)
