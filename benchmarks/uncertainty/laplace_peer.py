"""Last-layer Laplace with Kronecker factors and the probit link, over a grid of priors.

The answers at a given prior do not depend on the split, so each split only picks among them.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from laplace import Laplace
from torch.utils.data import DataLoader, TensorDataset

from laplace_serve.calibration_jobs.base.progress import progress
from laplace_serve.models.base.backbone import Floats
from laplace_serve.models.head.laplace import Predictive, softmax
from laplace_serve.models.head.sums import curvature_sum

from .detectors import linear_module
from .measures import Answers
from .workloads import Workload

# laplace-torch's own grid stops at 1e4, short of the best prior for an underconfident network.
PRIORS = np.logspace(-4, 8, 37)
# laplace-torch forms Jacobians, which takes minutes an image at 1000 classes.
_MOST_CLASSES = 20
_BATCH = 500

Predict = Callable[[float, Floats], Floats]


@dataclass(frozen=True)
class AtPrior:
    pool: Answers
    confidence: dict[str, float]  # the mean on each set of outliers


def uses_library(work: Workload) -> bool:
    return work.layer.class_count <= _MOST_CLASSES


def run_laplace(work: Workload) -> list[AtPrior]:
    predict = library_probit(work) if uses_library(work) else own_probit(work)
    sets = [work.pool, *work.outliers.values()]
    features = np.concatenate([rows.features for rows in sets])
    ends = np.cumsum([len(rows.features) for rows in sets])[:-1]
    results = []
    with progress("Laplace priors", len(PRIORS)) as advance:
        for prior in PRIORS:
            pool, *outliers = np.split(predict(float(prior), features), ends)
            means = (float(part.max(axis=1).mean()) for part in outliers)
            confidence = dict(zip(work.outliers, means, strict=True))
            results.append(AtPrior(Answers.of(pool, work.labels), confidence))
            advance(1)
    return results


def library_probit(work: Workload) -> Predict:
    model = torch.nn.Sequential(torch.nn.Identity(), linear_module(work.layer))
    laplace = Laplace(
        model, "classification", subset_of_weights="last_layer", hessian_structure="kron"
    )
    images = TensorDataset(torch.tensor(work.fit.features), torch.tensor(work.fit_labels))
    laplace.fit(DataLoader(images, batch_size=_BATCH))

    def predict(prior: float, features: Floats) -> Floats:
        laplace.prior_precision = prior
        batches = torch.tensor(features).split(_BATCH)
        parts = [laplace(batch, pred_type="glm", link_approx="probit") for batch in batches]
        return torch.cat(parts).detach().numpy()

    return predict


def own_probit(work: Workload) -> Predict:
    curvature = curvature_sum("kron", "exact", work.layer)
    fit = work.fit.features.astype(np.float64)
    curvature.add(fit, softmax(work.layer.logits(fit)))
    posterior = curvature.posterior()

    def predict(prior: float, features: Floats) -> Floats:
        predictive = Predictive(replace(posterior, prior=prior), "probit")
        unused_variance = np.zeros(len(features))
        return predictive.probabilities(features, work.layer.logits(features), unused_variance)

    return predict
