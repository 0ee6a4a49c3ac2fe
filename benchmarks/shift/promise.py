"""How often the promise of --max-error holds on clean images, over draws of the validation set."""

from typing import NamedTuple

import numpy as np

from laplace_serve.calibration_jobs.base.progress import progress

from ..uncertainty.workloads import SETTINGS, Workload, score


class Promise(NamedTuple):
    held: float  # the share of draws
    errors: float  # among accepted images, the mean of the draws
    accepted: float


def try_promise(work: Workload, max_error: float, draws: int, *, disjoint: bool) -> Promise:
    """Each draw fits all that depends on the validation set, so a leak from its reuse counts.

    Drawn with replacement, the pool is the very population that the promise is about. The other
    half of a disjoint split is a sample of it, whose own noise can pass the limit.
    """
    settings, count = SETTINGS.model_copy(update={"max_error": max_error}), len(work.labels)
    rates, shares = [], []
    with progress("Draws of the validation set", draws) as advance:
        for seed in range(draws):
            drawn = np.random.default_rng(seed).choice(count, count // 2, replace=not disjoint)
            scores = score(work.calibrate(drawn, settings).head, work.pool)
            judged = np.delete(np.arange(count), drawn if disjoint else [])
            accepted = judged[scores.accepted[judged]]
            wrong = scores.class_index[accepted] != work.labels[accepted]
            rates.append(wrong.sum() / max(len(wrong), 1))
            shares.append(len(accepted) / len(judged))
            advance(1)
    held = np.mean(np.array(rates) <= max_error)
    return Promise(float(held), float(np.mean(rates)), float(np.mean(shares)))
