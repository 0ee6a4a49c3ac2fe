"""Run all methods and splits on one network."""

import multiprocessing
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

import numpy as np
from threadpoolctl import threadpool_limits

from laplace_serve.calibration_jobs.base.progress import log, progress
from laplace_serve.models.base.backbone import Floats

from .detectors import run_detectors
from .laplace_peer import run_laplace, uses_library
from .measures import Summary
from .splits import Experiment, Figures, auroc_on, title
from .workloads import Recipe, Workload


@dataclass(frozen=True)
class Results:
    recipe: Recipe
    pool_images: int
    real_laplace: bool
    values: dict[tuple[str, str], Floats]  # by method and measure, one for each split
    standard: list[str]  # each detector at the setting chosen without real OOD images
    all_settings: list[str]
    unusable: dict[str, str]

    def summary(self, method: str, measure: str) -> Summary:
        return Summary.of(self.values[method, measure])

    def margin(self, method: str, other: str, measure: str) -> Summary:
        """Paired: both methods saw the same images in each split."""
        return Summary.of(self.values[method, measure] - self.values[other, measure])

    def best(self, methods: list[str], sets: str) -> str:
        return max(methods, key=lambda method: self.values[method, auroc_on(sets)].mean())


def measure(recipe: Recipe, work: Workload, splits: int, rate_splits: int, jobs: int) -> Results:
    candidates, unusable = run_detectors(work)
    experiment = Experiment(work, recipe.near, run_laplace(work), candidates, splits)

    values = defaultdict(list)
    count = max(splits, rate_splits)
    # Forked workers share the features and statistics, with no copy and no second import.
    context = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(jobs, context, _start_worker, (experiment,)) as workers:
        finished = workers.map(_run_split, range(count))
        with progress("Splits", count) as advance:
            for figures in finished:
                for key, value in figures.items():
                    values[key].append(value)
                advance(1)
    return Results(
        recipe,
        len(work.labels),
        uses_library(work),
        {key: np.array(series) for key, series in values.items()},
        standard=[title(candidate) for candidate in candidates if candidate.standard],
        all_settings=[title(candidate) for candidate in candidates],
        unusable=unusable,
    )


_experiment: Experiment


def _start_worker(experiment: Experiment) -> None:
    global _experiment
    _experiment = experiment
    threadpool_limits(1)
    log.setLevel("ERROR")


def _run_split(seed: int) -> Figures:
    return _experiment.run(seed)
