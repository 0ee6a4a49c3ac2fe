"""pytorch-ood's detectors, fitted on the fit set. No split changes their scores."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from pytorch_ood import detector as ood

from laplace_serve.calibration_jobs.base.progress import log
from laplace_serve.models.base.backbone import Floats, LastLayer

from .measures import auroc
from .workloads import Workload

_BATCH = 1000


@dataclass(frozen=True)
class Candidate:
    """One detector at one setting."""

    detector: str
    setting: str
    standard: bool  # chosen without any real OOD image
    pool: Floats
    ood: dict[str, Floats]


@dataclass(frozen=True)
class _Family:
    name: str
    build: Callable[..., Any]
    parameter: str | None = None
    standard: Sequence[float | None] = (None,)
    others: Sequence[float] = ()


class _LeanFdbd(ood.fDBD):
    """The same distances between weight rows, without the library's 8 GB (k, k, d) array."""

    def _precompute_denom_matrix(self) -> None:
        weight = self.head.weight.data.double()
        self._denom_matrix = torch.cdist(weight, weight).float().fill_diagonal_(1)


def linear_module(layer: LastLayer) -> torch.nn.Linear:
    module = torch.nn.Linear(*layer.weight.shape[::-1])
    module.load_state_dict({"weight": torch.tensor(layer.weight), "bias": torch.tensor(layer.bias)})
    return module


@torch.no_grad()
def run_detectors(work: Workload) -> tuple[list[Candidate], dict[str, str]]:
    """The scores of each candidate, and the reason for each detector that cannot work here."""
    head = linear_module(work.layer).requires_grad_(False)
    candidates, unusable = [], _unusable(work, head)
    for family in _families(work, head):
        if family.name in unusable:
            continue
        log.info("pytorch-ood: %s", family.name)
        for value in dict.fromkeys([*family.standard, *family.others]):
            options = {} if family.parameter is None else {family.parameter: value}
            score = _fitted(family.build(**options), work, head)
            pool = score(work.pool.features)
            outliers = {name: score(rows.features) for name, rows in work.ood.items()}
            setting = f"{family.parameter}={value:g}" if options else ""
            standard = value in family.standard
            if all(np.isfinite(scores).all() for scores in (pool, *outliers.values())):
                candidates.append(Candidate(family.name, setting, standard, pool, outliers))
            elif standard:
                unusable[family.name] = "some of its scores are not finite"
    return candidates, unusable


def _families(work: Workload, head: torch.nn.Linear) -> Iterator[_Family]:
    images, width = work.fit.features.shape
    classes = work.layer.class_count
    encoder, weights = torch.nn.Identity(), {"w": head.weight, "b": head.bias}

    yield _Family("MSP", partial(ood.MaxSoftmax, None))
    yield _Family("MaxLogit", partial(ood.MaxLogit, None))
    yield _Family("Entropy", partial(ood.Entropy, None))
    yield _Family("Energy", partial(ood.EnergyBased, None))
    # The library's documentation: all classes, or the top 100 on ImageNet.
    gen = partial(ood.GEN, None, M=min(classes, 100))
    yield _Family("GEN", gen, "gamma", [0.1], ood.GEN.hyperparameter_space["gamma"])
    # The default of 50 would reach into other classes where a class has fewer images than that.
    knn = partial(ood.KNN, None)
    yield _Family("KNN", knn, "k", [min(50, max(images // classes, 1))], (1, 10, 50, 200))
    yield _Family("Mahalanobis", partial(ood.Mahalanobis, None))
    yield _Family("RMD", partial(ood.RMD, None))
    if images <= classes:
        # What the library's Mahalanobis reduces to when its ridge is the whole covariance.
        yield _Family("Nearest class mean", partial(ood.KNN, None, k=1, normalize=False))
    # Half the rank of the fit features: at the full rank no residual is left to scale by.
    rank = min(images, width)
    yield _Family("ViM", partial(ood.ViM, None, **weights), "d", [rank // 2], [rank // 4])
    yield _Family("fDBD", partial(_LeanFdbd, encoder, head))
    nci, alphas = partial(ood.NCI, encoder, head), ood.NCI.hyperparameter_space["alpha"]
    alpha = max(alphas, key=lambda alpha: _against_noise(nci(alpha=alpha), work, head))
    # Tuning on noise may do harm, so the library's default of 0 competes as well.
    yield _Family("NCI", nci, "alpha", [0.0, alpha], alphas)
    yield _Family("NNGuide", partial(ood.NNGuide, encoder, head), "k", [10], (1, 50, 200))
    yield _Family("SHE", partial(ood.SHE, encoder, head))
    yield _Family("LTS", partial(ood.LTS, encoder, head))
    yield _Family("DICE", partial(ood.DICE, encoder, **weights), "p", [0.7])


def _unusable(work: Workload, head: torch.nn.Linear) -> dict[str, str]:
    reasons = {}
    if np.bincount(work.fit_labels).max() == 1:
        reason = "one image a class leaves no within-class covariance"
        reasons = dict.fromkeys(("Mahalanobis", "RMD"), reason)
    right = head(torch.tensor(work.fit.features)).argmax(dim=1).numpy() == work.fit_labels
    if len(np.unique(work.fit_labels[right])) < work.layer.class_count:
        reasons["SHE"] = "it needs a correctly classified fit image of every class"
    return reasons


def _fitted(detector: Any, work: Workload, head: torch.nn.Linear) -> Callable[[Floats], Floats]:
    if hasattr(detector, "predict_logits"):
        # In float32 the softmax rounds to 1 and ties, which would be unfair to these detectors.
        return lambda rows: detector.predict_logits(head(torch.tensor(rows)).double()).numpy()
    if detector.requires_fit:
        detector.fit_features(torch.tensor(work.fit.features), torch.tensor(work.fit_labels))
    # DICE forms an (images, k, d) array.
    step = 2 if isinstance(detector, ood.DICE) else _BATCH
    return lambda rows: torch.cat(
        [detector.predict_features(batch) for batch in torch.tensor(rows).split(step)]
    ).numpy()


def _against_noise(detector: Any, work: Workload, head: torch.nn.Linear) -> float:
    """No method is given real OOD images, so one that must be tuned gets Gaussian noise."""
    score = _fitted(detector, work, head)
    return auroc(score(work.fit.features), score(work.tuning_noise.features))
