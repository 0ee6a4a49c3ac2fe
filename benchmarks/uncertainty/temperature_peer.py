"""netcal's temperature scaling, checked against a direct search."""

from contextlib import redirect_stdout
from io import StringIO

import numpy as np
from netcal.scaling import TemperatureScaling
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax, softmax

from laplace_serve.models.base.backbone import Floats, Ints

_NLL_TOLERANCE = 1e-3


def fit_temperature(logits: Floats, labels: Ints) -> tuple[float, bool]:
    """The factor 1/T, and whether it is netcal's.

    Where netcal stops short of the optimum, the optimum takes its place: a peer that has not
    converged would be too easy to beat.
    """
    logits = logits.astype(np.float64)

    def nll(factor: float) -> float:
        return -float(log_softmax(factor * logits, axis=1)[np.arange(len(labels)), labels].mean())

    scaling = TemperatureScaling()
    # netcal prints a warning whenever a split lacks a class, which one temperature does not mind.
    with redirect_stdout(StringIO()):
        scaling.fit(softmax(logits, axis=1), np.eye(logits.shape[1])[labels])
    factor = float(np.ravel(scaling.temperature)[0])
    best = minimize_scalar(nll, bounds=(0.02, 20), method="bounded", options={"xatol": 1e-3})
    converged = bool(nll(factor) <= best.fun * (1 + _NLL_TOLERANCE))
    return factor if converged else float(best.x), converged
