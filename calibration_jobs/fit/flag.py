"""Fit the flag: statistics from the fit set, and scale and ranks from the validation set."""

from functools import partial
from typing import Self, get_args

import numpy as np

from ...models.base.arrays import Activations, Floats, Ints
from ...models.base.backbone import LastLayer
from ...models.base.choices import OodScore, Signal
from ...models.base.errors import SettingsError
from ...models.bundle.head_arrays import in_float32
from ...models.bundle.manifest import NEWER_SIGNALS
from ...models.head.links import class_logits
from ...models.head.ood.conformal import Reference
from ...models.head.ood.flag import Flag, Fusion
from ...models.head.ood.gaussian import GaussianSum
from ...models.head.ood.signals import Signals, unit_length
from ...models.head.ood.tails import Tails
from ..base.rows import Rows

_FROM_STAGES = ("stages", "peak")
# These say little about an image of an unknown class. Counted only where they are clearly
# unusual, they add no noise to the signals that do.
_ALLOWANCES: dict[Signal, float] = {"mahalanobis": 1, "stages": 1, "peak": 1, "pixels": 2}


def choose_signals(
    score: OodScore, stage_width: int, shift_aware: bool = False
) -> tuple[Signal, ...]:
    if score in _FROM_STAGES and not stage_width:
        raise SettingsError(
            f"--ood-score {score} needs a convolutional network with earlier stages, and this one "
            "has none. Use --ood-score fused."
        )
    if score != "fused":
        return (score,)
    left_out = {"confidence"} if stage_width else {"confidence", *_FROM_STAGES}
    left_out |= set() if shift_aware else NEWER_SIGNALS
    return tuple(name for name in get_args(Signal) if name not in left_out)


class _FlagTally:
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


def fit_signals(
    layer: LastLayer, names: tuple[Signal, ...], rows: Rows, stage_width: int, class_counts: Ints
) -> Signals:
    sums = rows.tally(
        "Fitting the flag", partial(_FlagTally, layer, names, stage_width, class_counts)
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


def calibrate_flag(
    names: tuple[Signal, ...], signals: Signals, values: Floats, predicted: Ints, groups: Ints
) -> Flag:
    tails = Tails.of(values)
    fusion = _fusion(names, signals.layer.class_count)
    scores = fusion.scores(tails.surprises(values))
    return Flag(names, signals, tails, fusion, Reference.of(scores, predicted, groups))


def _fusion(names: tuple[Signal, ...], class_count: int) -> Fusion:
    if len(names) == 1:
        return Fusion(np.ones(1), np.zeros(1))
    allowances = np.array([_ALLOWANCES.get(name, 0) for name in names], np.float64)
    # With two classes, the other signals all restate one number.
    logit_weight = 0.5 if class_count == 2 else 1.0
    return Fusion(np.where(allowances > 0, 1, logit_weight), allowances)
