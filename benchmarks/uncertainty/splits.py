"""One random split: tune on one half of the pool, and measure on the other."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import softmax

from laplace_serve.calibration_jobs.fitting.features import ImageFeatures
from laplace_serve.models.base.backbone import Bools, Floats, Ints
from laplace_serve.models.head.flag import is_flagged
from laplace_serve.models.head.head import Head, Scores

from .detectors import Candidate
from .laplace_peer import AtPrior
from .measures import Answers, auroc
from .sets_peer import lac_sets
from .temperature_peer import fit_temperature
from .workloads import SETTINGS, Workload, score, take

OURS, MAP, TEMPERATURE, LAPLACE = "laplace-serve", "MAP", "Temperature scaling", "Laplace kron"
PAPER, LAC = "The paper's confidence", "TorchCP LAC"

Figures = dict[tuple[str, str], float]  # by method and measure


def auroc_on(name: str) -> str:
    return f"AUROC {name}"


def confidence_on(name: str) -> str:
    return f"confidence {name}"


def title(candidate: Candidate) -> str:
    return candidate.detector + (f" ({candidate.setting})" if candidate.setting else "")


@dataclass(frozen=True)
class Experiment:
    """All that the splits have in common. None of it has been tuned on the pool."""

    work: Workload
    near: tuple[str, ...]
    laplace: list[AtPrior]
    candidates: list[Candidate]
    compared_splits: int  # later splits measure the flag's rate and the sets only

    def run(self, seed: int) -> Figures:
        work = self.work
        order = np.random.default_rng(seed).permutation(len(work.labels))
        validation, test = np.array_split(order, 2)
        head = work.calibrate(validation).head
        scores, labels = score(head, take(work.pool, test)), work.labels[test]
        logits = work.layer.logits(work.pool.features)

        figures = _set_figures(OURS, scores.in_set, labels)
        flagged = is_flagged(scores.ood_p_value, SETTINGS.false_flag_rate)
        figures[OURS, "false flags"] = 100 * float(flagged.mean())
        sets = lac_sets(
            logits[validation], work.labels[validation], logits[test], SETTINGS.coverage
        )
        if sets is not None:
            figures |= _set_figures(LAC, sets, labels)
        if seed < self.compared_splits:
            figures |= self._compare(head, scores, logits, validation, test)
        return figures

    def _compare(
        self, head: Head, scores: Scores, logits: Floats, validation: Ints, test: Ints
    ) -> Figures:
        work, labels = self.work, self.work.labels[test]
        outliers = {name: score(head, rows) for name, rows in work.outliers.items()}
        factor, converged = fit_temperature(logits[validation], work.labels[validation])
        laplace = min(self.laplace, key=lambda at: at.pool.losses[validation].mean())

        methods: dict[str, tuple[Answers, dict[str, float]]] = {}
        for method, scale in ((MAP, 1.0), (TEMPERATURE, factor)):
            means = {
                name: _mean_confidence(_scaled(scored.logits, scale))
                for name, scored in outliers.items()
            }
            methods[method] = Answers.of(_scaled(logits[test], scale), labels), means
        methods[LAPLACE] = laplace.pool.take(test), laplace.confidence
        means = {name: _mean_confidence(scored.probabilities) for name, scored in outliers.items()}
        ours = Answers.of(scores.probabilities, labels)._replace(predicted=scores.class_index)
        methods[OURS] = ours, means

        figures = {(TEMPERATURE, "converged"): float(converged)}
        for method, (answers, means) in methods.items():
            differing = answers.predicted != logits[test].argmax(axis=1)
            figures[method, "labels that differ"] = float(differing.sum())
            figures[method, "NLL"] = float(answers.losses.mean())
            figures[method, "ECE"] = answers.ece(labels)
            figures[method, "AURC"] = answers.aurc(labels)
            figures |= {(method, confidence_on(name)): mean for name, mean in means.items()}

        fused = {name: outliers[name].ood_score for name in work.ood}
        figures |= self._aurocs(OURS, scores.ood_score, fused)
        plain = replace(head, moderation=None)

        def doubt(images: ImageFeatures) -> Floats:
            return -score(plain, images).probabilities.max(axis=1)

        doubts = {name: doubt(images) for name, images in work.ood.items()}
        figures |= self._aurocs(PAPER, doubt(take(work.pool, test)), doubts)
        for candidate in self.candidates:
            figures |= self._aurocs(title(candidate), candidate.pool[test], candidate.ood)
        return figures

    def _aurocs(self, method: str, usual: Floats, unusual: dict[str, Floats]) -> Figures:
        by_set = {name: auroc(usual, scores) for name, scores in unusual.items()}
        by_set["mean"] = float(np.mean(list(by_set.values())))
        if self.near:
            by_set["near"] = float(np.mean([by_set[name] for name in self.near]))
        return {(method, auroc_on(name)): value for name, value in by_set.items()}


def _scaled(logits: Floats, factor: float) -> Floats:
    return softmax(factor * logits.astype(np.float64), axis=1)


def _mean_confidence(probabilities: Floats) -> float:
    return float(probabilities.max(axis=1).mean())


def _set_figures(method: str, members: Bools, labels: Ints) -> Figures:
    return {
        (method, "coverage"): 100 * float(members[np.arange(len(labels)), labels].mean()),
        (method, "set size"): float(members.sum(axis=1).mean()),
        (method, "empty sets"): 100 * float((~members.any(axis=1)).mean()),
    }
