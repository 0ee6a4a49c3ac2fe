"""The other ways to a confidence or to an accuracy without labels, tuned on the validation set."""

from collections.abc import Callable
from functools import partial

import numpy as np
from scipy.special import entr, softmax

from laplace_serve.calibration_jobs.fitting.features import ImageFeatures
from laplace_serve.models.base.backbone import Bools, Floats, Ints

from ..uncertainty.laplace_peer import PRIORS, library_probit, own_probit, uses_library
from ..uncertainty.measures import Answers
from ..uncertainty.temperature_peer import fit_temperature
from ..uncertainty.workloads import Workload

SOFTMAX, TEMPERATURE, LAPLACE = "softmax", "temperature scaling", "laplace-torch"

Method = Callable[[ImageFeatures], Floats]  # to probabilities


def fit_peers(work: Workload, validation: ImageFeatures, labels: Ints) -> dict[str, Method]:
    def scaled(factor: float, images: ImageFeatures) -> Floats:
        return softmax(factor * work.layer.logits(images.features).astype(np.float64), axis=1)

    factor, _ = fit_temperature(work.layer.logits(validation.features), labels)
    predict = library_probit(work) if uses_library(work) else own_probit(work)
    prior = min(
        PRIORS.tolist(),
        key=lambda prior: Answers.of(predict(prior, validation.features), labels).losses.mean(),
    )
    return {
        SOFTMAX: partial(scaled, 1.0),
        TEMPERATURE: partial(scaled, factor),
        LAPLACE: lambda images: predict(prior, images.features),
    }


def atc_estimates(validation: Floats, correct: Bools, shifted: Floats) -> dict[str, float]:
    """ATC (Garg et al. 2022): the share that scores above the validation set's error quantile."""
    scores = {
        "ATC, confidence": lambda probabilities: probabilities.max(axis=1),
        "ATC, entropy": lambda probabilities: -entr(probabilities).sum(axis=1),
    }
    return {
        name: float(np.mean(score(shifted) > np.quantile(score(validation), 1 - correct.mean())))
        for name, score in scores.items()
    }
