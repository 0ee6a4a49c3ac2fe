"""Tables 3 and 4 of the Cooling paper, and its curves of gradient norm and ECE."""

from collections import defaultdict
from itertools import product
from pathlib import Path
from typing import NamedTuple, get_args

import numpy as np
from matplotlib.figure import Figure

from laplace_serve.calibration_jobs.base.metrics import Outcomes
from laplace_serve.calibration_jobs.base.progress import log
from laplace_serve.calibration_jobs.fitting.tuning import Likelihood
from laplace_serve.calibration_jobs.sources.load import load_network
from laplace_serve.calibration_jobs.training.loop import Epoch
from laplace_serve.models.base.choices import Schedule
from laplace_serve.models.head.laplace import softmax

from ..markdown import table
from . import sets
from .runs import Options, logits_on, train_all
from .tables import beside, diverged, over_seeds

_MODES = {
    "none": "#555555",
    "distributed": "#009e73",
    "periodic": "#e69f00",
    "last-layer": "#0072b2",
}
_ACTIVATIONS = {"vgg-crelu": "CReLU", "vgg": "ReLU"}
# The claim: last-layer Cooling at a constant rate matches or beats a schedule.
_MAIN = {("none", "none"), ("none", "last-layer"), ("cosine", "none")}
_REDUCED, _FULL = {"width": 16, "epochs": 25}, {"width": 64, "epochs": 200}
_WARMUP_EPOCHS = 2


class Setting(NamedTuple):
    arch: str
    schedule: Schedule
    warmup: bool = False
    optimizer: str = "adam"

    def title(self) -> str:
        parts = [_ACTIVATIONS[self.arch], "constant" if self.schedule == "none" else self.schedule]
        return ", ".join(parts + ["warm-up"] * self.warmup + ["SGD"] * (self.optimizer == "sgd"))


# Test accuracy, in the order of _MODES.
_PAPER = {
    Setting("vgg-crelu", "none"): (71.8, 81.2, 83.9, 83.6),
    Setting("vgg-crelu", "cosine"): (83.6, 82.3, 83.7, 83.7),
    Setting("vgg", "none"): (74.6, 77.3, 78.1, 78.2),
    Setting("vgg", "cosine"): (77.9, 77.7, 78.2, 78.2),
    # Cooling is said to work through the size of the gradients, which Adam hides and SGD does not.
    Setting("vgg", "none", optimizer="sgd"): (74.7, 77.6, 79.2, 79.2),
    Setting("vgg", "cosine", optimizer="sgd"): (78.6, 78.3, 78.9, 78.9),
}


class Result(NamedTuple):
    history: list[Epoch]
    accuracy: float
    ece: float
    nll: float
    rescaled_nll: float  # after temperature scaling, which any network can be given


Results = dict[tuple[Setting, str], list[Result]]


def run(options: Options) -> str:
    folder = options.folder("cooling")
    data = sets.cifar(options, folder)
    common = {"data": data.train, "val": data.val} | (_FULL if options.full else _REDUCED)
    common["epochs"] = options.epochs or common["epochs"]
    settings = list(_PAPER)
    if options.full:
        grid = product(_ACTIVATIONS, get_args(Schedule), (False, True), ("adam", "sgd"))
        settings = [Setting(*values) for values in grid]
    cells, runs = {}, {}
    for seed, setting, mode in product(range(options.seeds), settings, _MODES):
        if seed == 0 or options.full or (setting.schedule, mode) in _MAIN:
            out = folder / f"{setting.title().replace(', ', '-').lower()}-{mode}-{seed}"
            warmup = min(_WARMUP_EPOCHS, common["epochs"]) * setting.warmup
            cells[out] = setting, mode
            runs[out] = (
                common | setting._asdict() | {"warmup": warmup, "cooling": mode, "seed": seed}
            )
    results: Results = defaultdict(list)
    histories = train_all(runs, options)
    for out, history in histories.items():
        log.info("Testing %s", out.name)
        results[cells[out]].append(_test(out, history, data))
    _draw_curves(results, folder / "cooling-curves.png")
    return "\n\n".join([_report(settings, results), *diverged(runs, histories)])


def _test(trained: Path, history: list[Epoch], data: sets.Sets) -> Result:
    network = load_network(str(trained))
    with np.load(data.val) as val:
        temperature, _ = Likelihood(
            logits_on(val["images"], network), val["labels"]
        ).best_temperature()
    logits = logits_on(data.test_images, network)
    plain, rescaled = (
        Outcomes.of(softmax(logits / each), logits.argmax(axis=1), data.test_labels)
        for each in (1.0, temperature)
    )
    return Result(history, 100 * plain.correct.mean(), plain.ece(), plain.nll(), rescaled.nll())


def _report(settings: list[Setting], results: Results) -> str:
    parts = ["The paper's figures are in brackets, and ± is the standard deviation over seeds."]
    for title, field, digits in (
        ("Test accuracy", "accuracy", 1),
        ("Test ECE", "ece", 3),
        ("Test NLL", "nll", 2),
        ("NLL after temperature scaling", "rescaled_nll", 2),
    ):
        rows = []
        for setting in settings:
            papers = (field == "accuracy" and _PAPER.get(setting)) or [None] * len(_MODES)
            ours = ([getattr(r, field) for r in results[setting, mode]] for mode in _MODES)
            cells = (beside(over_seeds(v, digits), p) for v, p in zip(ours, papers, strict=True))
            rows.append([setting.title(), *cells])
        parts.append(table([title, "no Cooling", *list(_MODES)[1:]], rows))
    return "\n\n".join(parts)


def _draw_curves(results: Results, path: Path) -> None:
    """Of the first seed."""
    curves = {
        "grad_norm": "gradient norm",
        "val_ece_before_cooling": "validation ECE,\nbefore that epoch's Cooling",
        "val_accuracy": "validation accuracy",
    }
    figure = Figure((15, 7.5), layout="constrained")
    grid = figure.subplots(len(curves), len(_PAPER), sharex=True, sharey="row")
    for row, (key, label) in zip(grid, curves.items(), strict=True):
        row[0].set_ylabel(label)
        for axes, setting in zip(row, _PAPER, strict=True):
            axes.grid(alpha=0.3)
            for mode, colour in _MODES.items():
                for result in results[setting, mode][:1]:
                    points = np.array([(epoch["epoch"], epoch[key]) for epoch in result.history])
                    dashes = "--" if mode == "periodic" else "-"
                    axes.plot(*points.T, dashes, color=colour, label=mode, zorder=2 + len(dashes))
    for top, bottom, setting in zip(grid[0], grid[-1], _PAPER, strict=True):
        top.set(title=setting.title(), yscale="log")
        bottom.set_xlabel("epoch")
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.savefig(path, dpi=90)
    log.info("Wrote %s", path)
