"""Fit the flag: statistics from the fit set, and scale and ranks from the validation set."""

from typing import get_args

import numpy as np

from ..models.arrays import Floats, Ints
from ..models.backbone import LastLayer
from ..models.choices import OodScore, Signal
from ..models.errors import SettingsError
from ..models.head_arrays import in_float32
from ..models.links import class_logits
from ..models.ood.conformal import Reference
from ..models.ood.flag import Flag, Fusion
from ..models.ood.gaussian import GaussianSum
from ..models.ood.signals import Signals, unit_length
from ..models.ood.tails import Tails
from .progress import progress
from .rows import Rows

_FROM_STAGES = ("stages", "peak")
# These say little about an image of an unknown class. Counted only where they are clearly
# unusual, they add no noise to the signals that do.
_FROM_ACTIVATIONS = ("mahalanobis", *_FROM_STAGES)
_ALLOWANCE = 1.0


def choose_signals(score: OodScore, stage_width: int) -> tuple[Signal, ...]:
    if score in _FROM_STAGES and not stage_width:
        raise SettingsError(
            f"--ood-score {score} needs a convolutional network with earlier stages, and this one "
            "has none. Use --ood-score fused."
        )
    if score != "fused":
        return (score,)
    left_out = {"confidence"} if stage_width else {"confidence", *_FROM_STAGES}
    return tuple(name for name in get_args(Signal) if name not in left_out)


def fit_signals(
    layer: LastLayer, names: tuple[Signal, ...], rows: Rows, stage_width: int, class_counts: Ints
) -> Signals:
    """Classes weigh the same, so that a rare one does not look unusual for being rare."""
    width = layer.weight.shape[1]
    features = GaussianSum(layer.class_count, width) if "mahalanobis" in names else None
    stages = GaussianSum(1, stage_width - 1) if "stages" in names else None
    total = np.zeros(width)
    with progress("Fitting the flag", len(rows)) as advance:
        for batch in rows.batches():
            predicted = class_logits(layer.logits(batch.features)).argmax(axis=1)
            weights = 1 / class_counts[predicted]
            total += weights @ batch.features
            if features:
                features.add(unit_length(batch.features), predicted, weights)
            if stages:
                stages.add(batch.stages[:, :-1], np.zeros_like(predicted), weights)
            advance(len(predicted))
    weight = class_logits(layer.weight.T).T
    bearings = unit_length(weight - weight.mean(axis=0))
    return Signals(
        layer,
        mean_features=(total / np.count_nonzero(class_counts)).astype(np.float32),
        features=features and in_float32(features.by_class(bearings)),
        stages=stages and in_float32(stages.pooled()),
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
    from_activations = np.isin(names, _FROM_ACTIVATIONS)
    # With two classes, the other signals all restate one number.
    logit_weight = 0.5 if class_count == 2 else 1.0
    return Fusion(np.where(from_activations, 1, logit_weight), _ALLOWANCE * from_activations)
