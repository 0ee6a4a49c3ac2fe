"""All that a fit takes from the fit set: the posterior's curvature and the flag's statistics.

It needs no labels, and nothing here depends on the validation set.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Self, get_args

import numpy as np

from ...models.base.backbone import Activations, Ints, LastLayer, array_fields, in_float32
from ...models.base.choices import Damping, OodScore, Signal, Structure
from ...models.base.errors import SettingsError
from ...models.bundle.bundle import Bundle
from ...models.bundle.manifest import FitSettings
from ...models.head.flag import Signals, unit_length
from ...models.head.head import decide
from ...models.head.laplace import Posterior, class_logits, softmax
from ...models.head.sums import GaussianSum, curvature_sum
from ..base.progress import log
from ..base.rows import Rows
from .settings import check_settings

_FROM_STAGES = ("stages", "peak")
_SHIFT_AWARE_ONLY = {"relative_mahalanobis", "pixels"}


@dataclass(frozen=True)
class FitSetStatistics:
    layer: LastLayer
    structure: Structure
    posterior: Posterior
    names: tuple[Signal, ...]
    signals: Signals


def fit_statistics(layer: LastLayer, rows: Rows, settings: FitSettings) -> FitSetStatistics:
    structure = check_settings(settings, layer)
    log.info("Fitting a %s posterior on %d images", structure, len(rows))
    sums = rows.accumulate(
        "Summing the curvature", partial(_CurvatureSums, layer, structure, settings.damping)
    )
    names = _choose_signals(settings.ood_score, sums.stage_width, settings.shift_aware)
    signals = _fit_signals(layer, names, rows, sums.stage_width, sums.class_counts)
    return FitSetStatistics(layer, structure, sums.curvature.posterior(), names, signals)


def stored_statistics(bundle: Bundle) -> FitSetStatistics:
    """What `fit_statistics` gave when the bundle was fitted, as far as float32 keeps it."""
    layer, posterior, signals = bundle.head.model
    # Tuning needs float64. The way back to float32 gives the very same numbers.
    widened = {name: each.astype(np.float64) for name, each in array_fields(posterior).items()}
    fitted, posterior = bundle.manifest.fitted, replace(posterior, **widened)
    return FitSetStatistics(layer, fitted.structure, posterior, fitted.signals, signals)


def _choose_signals(score: OodScore, stage_width: int, shift_aware: bool) -> tuple[Signal, ...]:
    if score in _FROM_STAGES and not stage_width:
        raise SettingsError(
            f"--ood-score {score} needs a convolutional network with earlier stages, and this one "
            "has none. Use --ood-score fused."
        )
    if score != "fused":
        return (score,)
    left_out = {"confidence"} if stage_width else {"confidence", *_FROM_STAGES}
    left_out |= set() if shift_aware else _SHIFT_AWARE_ONLY
    return tuple(name for name in get_args(Signal) if name not in left_out)


def _fit_signals(
    layer: LastLayer, names: tuple[Signal, ...], rows: Rows, stage_width: int, class_counts: Ints
) -> Signals:
    sums = rows.accumulate(
        "Fitting the flag", partial(_FlagSums, layer, names, stage_width, class_counts)
    )
    weight = class_logits(layer.weight.T).T
    bearings = unit_length(weight - weight.mean(axis=0))
    relative = sums.features if "relative_mahalanobis" in names else None
    return Signals(
        layer,
        mean_features=(sums.total / np.count_nonzero(class_counts)).astype(np.float32),
        features=sums.features and in_float32(sums.features.by_class(bearings)),
        stages=sums.stages and in_float32(sums.stages.pooled()),
        background=relative and in_float32(relative.pooled()),
    )


class _CurvatureSums:
    """The first pass, which also finds out what the flag's pass needs to know."""

    def __init__(self, layer: LastLayer, structure: Structure, damping: Damping) -> None:
        self._layer = layer
        self.curvature = curvature_sum(structure, damping, layer)
        self.class_counts = np.zeros(layer.class_count, np.int64)
        self.stage_width = 0

    def add(self, batch: Activations) -> None:
        layer, features = self._layer, batch.features.astype(np.float64)
        self.curvature.add(features, softmax(layer.logits(features))[:, -len(layer.weight) :])
        predicted = decide(layer.logits(batch.features), None)
        self.class_counts += np.bincount(predicted, minlength=layer.class_count)
        self.stage_width = batch.stages.shape[1]

    def merge(self, other: Self) -> None:
        self.curvature.merge(other.curvature)
        self.class_counts += other.class_counts
        self.stage_width = other.stage_width


class _FlagSums:
    """Classes weigh the same, so that a rare one does not look unusual for being rare.

    That takes a second pass: one pass would have to keep a d × d sum for each class.
    """

    def __init__(
        self, layer: LastLayer, names: tuple[Signal, ...], stage_width: int, class_counts: Ints
    ) -> None:
        width = layer.weight.shape[1]
        self._layer = layer
        # Another machine may round a tie towards a class that the first pass never saw.
        self._class_weights = 1 / np.maximum(class_counts, 1)
        self.total = np.zeros(width)
        by_class = "mahalanobis" in names or "relative_mahalanobis" in names
        self.features = GaussianSum(layer.class_count, width) if by_class else None
        self.stages = GaussianSum(1, stage_width - 1) if "stages" in names else None

    def add(self, batch: Activations) -> None:
        predicted = class_logits(self._layer.logits(batch.features)).argmax(axis=1)
        weights = self._class_weights[predicted]
        self.total += weights @ batch.features
        if self.features:
            self.features.add(unit_length(batch.features), predicted, weights)
        if self.stages:
            self.stages.add(batch.stages[:, :-1], np.zeros_like(predicted), weights)

    def merge(self, other: Self) -> None:
        self.total += other.total
        if self.features and other.features:
            self.features.merge(other.features)
        if self.stages and other.stages:
            self.stages.merge(other.stages)
