"""Small random last layers and features, in float64, with every dimension different."""

import numpy as np

from laplace_serve.calibration_jobs.base.rows import Rows
from laplace_serve.calibration_jobs.fitting.calibration import calibrate
from laplace_serve.calibration_jobs.fitting.statistics import fit_statistics
from laplace_serve.models.base.backbone import Activations, LastLayer
from laplace_serve.models.bundle.manifest import FitSettings
from laplace_serve.models.head.laplace import softmax
from laplace_serve.models.head.sums import curvature_sum


def random_layer(logits, width=5, bias=True, seed=0):
    rng = np.random.default_rng(seed)
    return LastLayer(rng.normal(size=(logits, width)), rng.normal(size=logits) if bias else None)


def random_features(count, width=5, seed=1):
    return np.random.default_rng(seed).normal(0.5, 1, (count, width)).clip(min=0)


def posterior_of(layer, features, structure, damping="exact", batch=1000):
    total = curvature_sum(structure, damping, layer)
    for start in range(0, len(features), batch):
        rows = features[start : start + batch]
        total.add(rows, softmax(layer.logits(rows))[:, -len(layer.weight) :])
    return total.posterior()


class World:
    """Gaussian classes, and a layer whose logits are the true ones times `sharpness`."""

    def __init__(
        self, classes=4, width=12, sharpness=1.0, spread=0.8, shares=None, one_logit=False
    ):
        self.rng = np.random.default_rng(0)
        self.means = self.rng.normal(0, spread, (classes, width))
        self.shares = shares
        weight, bias = sharpness * self.means, -sharpness * np.square(self.means).sum(axis=1) / 2
        if one_logit:
            weight, bias = weight[1:] - weight[0], bias[1:] - bias[0]
        self.layer = LastLayer(weight.astype(np.float32), bias.astype(np.float32))

    def draw(self, count):
        labels = self.rng.choice(len(self.means), count, p=self.shares)
        features = self.means[labels] + self.rng.normal(size=(count, self.means.shape[1]))
        stages = self.rng.gamma(4, size=(count, 6))
        return Activations(features.astype(np.float32), stages.astype(np.float32)), labels

    def fit(self, fit_count=1000, val_count=1000, **options):
        settings = FitSettings(**options)
        statistics = fit_statistics(self.layer, Rows.of(self.draw(fit_count)[0]), settings)
        validation, labels = self.draw(val_count)
        return calibrate(statistics, Rows.of(validation), labels, settings)
