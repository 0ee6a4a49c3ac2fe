"""A last layer that labels have taught, and its posterior. See docs/method.md#the-update.

It reads the earlier stages' channel means beside the features, since those still show what a
network that was trained on other images has learnt to ignore. Its curvature is the fit set's plus
the labels', as in Ritter, Botev and Barber (2018), Online structured Laplace approximations for
overcoming catastrophic forgetting.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ..base.backbone import Activations, Bools, Floats, Ints, LastLayer
from .flag import Gaussians, Signals
from .laplace import Posterior

# Decoding the same picture again moves its pixel statistics by less.
_SAME_PICTURE = 1e-4
_MIN_LABELS = 200
_MIN_FLAGS = 5  # among the validation images, for a threshold to rest on


class Model(NamedTuple):
    """What a head knows before it is calibrated."""

    layer: LastLayer
    posterior: Posterior
    signals: Signals


@dataclass(frozen=True)
class Update:
    """All in which an updated model differs from the fit's. A bundle stores it as it is."""

    weight: Floats  # (logits, features + stage means)
    stage_centre: Floats
    stage_scales: Floats
    curvature: Floats
    # The flag's centres, moved to the labelled images. Their spreads stay the fit set's.
    mean_features: Floats
    bias: Floats | None = None
    class_means: Floats | None = None
    stage_means: Floats | None = None
    background_means: Floats | None = None

    def applied_to(self, fit: Model) -> Model:
        def moved(gaussians: Gaussians | None, means: Floats | None) -> Gaussians | None:
            return gaussians and replace(gaussians, means=means)

        layer = UpdatedLayer(self.weight, self.bias, self.stage_centre, self.stage_scales)
        posterior = UpdatedPosterior(
            has_bias=fit.posterior.has_bias,
            fit=fit.posterior,
            width=fit.layer.weight.shape[1],
            curvature=self.curvature,
        )
        signals = Signals(
            layer,
            self.mean_features,
            moved(fit.signals.features, self.class_means),
            moved(fit.signals.stages, self.stage_means),
            moved(fit.signals.background, self.background_means),
        )
        return Model(layer, posterior, signals)


@dataclass(frozen=True)
class UpdatedLayer(LastLayer):
    stage_centre: Floats
    stage_scales: Floats

    def inputs(self, activations: Activations) -> Floats:
        means = activations.stages[:, : len(self.stage_centre)]
        return np.hstack([activations.features, (means - self.stage_centre) * self.stage_scales])


@dataclass(frozen=True, kw_only=True)
class UpdatedPosterior(Posterior):
    """Diagonal along the fit's own directions and the stage means.

    So all of a bundle's heads share the one large product, and each adds a vector.
    """

    fit: Posterior
    width: int  # of the features
    curvature: Floats  # the fit set's and the labels', for each of the `variance_terms`

    def variance_terms(self, features: Floats, shared: Floats | None = None) -> Floats:
        shared = self.fit.variance_terms(features[:, : self.width]) if shared is None else shared
        return np.hstack([shared, np.square(features[:, self.width :])])

    def variance_weights(self) -> Floats:
        return 1 / self.precision_eigenvalues()

    def shared_variance(self, features: Floats, terms: Floats | None = None) -> Floats:
        return super().shared_variance(features, self.variance_terms(features, terms))

    def precision_eigenvalues(self) -> Floats:
        return self.curvature + self.prior

    def margin_directions(self) -> Floats:
        shared = self.fit.margin_directions()
        stages = len(self.curvature) - shared.shape[1]
        directions = np.insert(np.pad(shared, [(0, 0), (0, stages)]), [self.width] * stages, 0, 0)
        directions[self.width : self.width + stages, shared.shape[1] :] = np.eye(stages)
        return directions

    def logit_variances(self, features: Floats) -> Floats:
        raise TypeError("An updated head has the shared link.")

    def logit_draws(self, features: Floats, noise: Floats) -> Floats:
        raise TypeError("An updated head has the shared link.")

    def expected_shapes(self, logits: int, features: int) -> dict[str, tuple[int, ...]]:
        return {"curvature": self.variance_terms(np.zeros((1, features), np.float32)).shape[1:]}


@dataclass(frozen=True)
class Trial:
    """How the head before this one (row 0) and this one (row 1) answered the labelled images.

    Each image was judged by a layer that it had not taught.
    """

    labels: Ints  # (n,); -1 for an image of no class
    predicted: Ints  # (2, n), as are the others
    confidence: Floats
    flagged: Bools
    accepted: Bools


def labels_wanted(false_flag_rate: float) -> int:
    """Of a random sample, to calibrate a new head well."""
    return max(_MIN_LABELS, math.ceil(_MIN_FLAGS / false_flag_rate))


def same_pictures(statistics: Floats, others: Floats) -> Ints:
    """For each row of pixel statistics, a row of `others` that is the same picture, or -1."""
    order = np.argsort(others[:, 0])
    ends = others[order, 0].searchsorted(statistics[:, :1] + [-_SAME_PICTURE, _SAME_PICTURE])
    found = np.full(len(statistics), -1)
    for row, (start, stop) in enumerate(ends.tolist()):
        near = order[start:stop]
        same = near[(np.abs(others[near] - statistics[row]) < _SAME_PICTURE).all(axis=1)]
        found[row] = same[0] if len(same) else -1
    return found
