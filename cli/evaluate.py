"""The commands that run a bundle over a data set: `evaluate` and `score`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import typer

from .. import calibration_jobs
from ..models.base.choices import EngineName, Precision
from ..models.base.errors import SettingsError
from .output import hide_ray_output, print_table

# 1 is an error and 2 a wrong command line, so CI can tell a poor model from a broken job.
GATE_MISSED = 3


def evaluate(
    bundle: Path,
    *,
    data: Path,
    out: Path,
    ood: list[str] | None = None,
    baseline: Path | None = None,
    source: str | None = None,
    no_worse: bool = False,
    min_accuracy: float | None = None,
    max_ece: float | None = None,
    max_nll: float | None = None,
    max_brier: float | None = None,
    min_coverage: float | None = None,
    max_error: float | None = None,
    max_false_flag_rate: float | None = None,
    min_auroc: float | None = None,
    max_far_confidence: float | None = None,
    device: str = "auto",
    engine: EngineName = "auto",
) -> None:
    """Measure a bundle on new data, and write metrics.json and an HTML report.

    The exit status is 3 if a gate is missed, 1 for an error, and 2 for a wrong command line.
    Shares run from 0 to 1. A gate judges the value and not its interval, so leave room for noise.

    Options:
        data: Measure on these ordinary images, which neither training nor the fit used:
            {data_forms}. Without labels, the accuracy is only estimated, and calibration and
            coverage are not measured.
        out: Write metrics.json and report.html to this folder. Only an earlier evaluation's files
            are replaced. The report holds thumbnails and file names.
        ood NAME=DATA: Also measure on this named set of images that should be flagged. Its labels
            are ignored. The option may be repeated.
        baseline: Score the same images with this older bundle, and show what got worse.

    Gates:
        no_worse: Require that no figure is worse than --baseline's beyond noise.
        min_accuracy: Require at least this accuracy. It needs labels.
        max_ece: Allow at most this expected calibration error. It needs labels.
        max_nll: Allow at most this negative log-likelihood. It needs labels.
        max_brier: Allow at most this Brier score, from 0 to 2. It needs labels.
        min_coverage: Require that this share of prediction sets holds the true class. It needs
            labels.
        max_error: Allow at most this share of accepted images to be wrong. It needs labels, and a
            bundle from `fit --max-error`.
        max_false_flag_rate: Allow at most this share of --data to be flagged.
        min_auroc: Require at least this AUROC on each --ood set. The built-in sets do not count.
        max_far_confidence: Allow at most this mean confidence on noise that is scaled by 2000.
    """
    arguments: dict[str, Any] = locals() | {"ood": _named_sets(ood or [])}

    from ..calibration_jobs.evaluation.gates import as_typed

    metrics = calibration_jobs.evaluate(**arguments)
    summary = "\n".join(metrics["summary"])
    if metrics["baseline"]:
        # It opens with what got worse, which is to be read first.
        print(summary, end="\n\n")
        _print_verdicts(metrics["baseline"]["verdicts"])
        _print_figures(metrics)
    else:
        _print_figures(metrics)
        print(summary)
    for gate in metrics["gates"]:
        verdict = "Passed" if gate["passed"] else "MISSED"
        print(f"{verdict} {as_typed(gate)}: {gate['figure']} is {gate['value']:.4g}")
    print(f"\nWrote {out / 'report.html'} and {out / 'metrics.json'}.")
    if not metrics["passed"]:
        raise typer.Exit(GATE_MISSED)


def _named_sets(pairs: list[str]) -> dict[str, Path]:
    sets: dict[str, Path] = {}
    for pair in pairs:
        name, _, path = pair.partition("=")
        if not name or not path:
            raise SettingsError(f"--ood is {pair!r}. Write NAME=DATA, such as pets=images/pets.")
        if name in sets:
            raise SettingsError(f"Two --ood sets are named {name!r}. Give each its own name.")
        sets[name] = Path(path)
    return sets


def _print_verdicts(rows: list[dict[str, Any]]) -> None:
    from ..calibration_jobs.evaluation.baseline import VerdictCells, verdict_cells

    # Most built-in sets are flagged in full by both bundles. The report lists those too.
    moved = [row for row in rows if not row["built_in"] or row["verdict"] != "within_noise"]
    print_table(VerdictCells._fields, map(verdict_cells, moved))
    if left_out := len(rows) - len(moved):
        print(f"{left_out} more figures, of the built-in sets, are within noise.")
    print()


def _print_figures(metrics: Mapping[str, Any]) -> None:
    from ..calibration_jobs.evaluation.report import TITLES, commonest_reason

    if metrics["methods"]:
        forms = {"accuracy": ".1%", "mean_confidence": ".1%"}
        forms |= dict.fromkeys(("nll", "brier", "ece"), ".3f") | {"aurc": ".4f"}
        print_table(
            ["method", "accuracy", "confidence", "NLL", "Brier", "ECE", "AURC"],
            [
                [TITLES[method], *(format(each[key]["value"], form) for key, form in forms.items())]
                for method, each in metrics["methods"].items()
            ],
        )
        print()
    shares = ["flagged", "accepted"] if metrics["decision"] else ["flagged"]
    rows = []
    for name, each in (*metrics["ood"].items(), *metrics["built_in"].items()):
        if each["images"]:
            plain, own = each["methods"]["map"], each["methods"]["bundle"]
            versus = [f"{own[key]:.3f} ({plain[key]:.3f})" for key in ("auroc", "mmc")]
            values = [f"{each[key]['value']:.1%}" for key in shares]
            rows.append([name, *values, *versus, commonest_reason(each["reasons"])])
    print_table(["unusual set", *shares, "AUROC (MAP's)", "MMC (MAP's)", "main reason"], rows)
    print()


def score(
    bundle: Path,
    data: Path,
    *,
    out: Path,
    top_k: int = 5,
    false_flag_rate: float | None = None,
    source: str | None = None,
    device: str = "auto",
    engine: EngineName = "auto",
    precision: Precision = "float32",
    ray: str | None = None,
) -> None:
    """Score images into a file, one row each, in input order.

    The fields are those of the HTTP answer. An unreadable image gets a row with `error`.

    Arguments:
        data: Score one image, or {data_forms}.

    Options:
        out: Write the results to this .jsonl, .csv or .parquet file. Parquet needs the extra
            `parquet`.
        top_k: List this many of the likeliest classes in `top`.
        false_flag_rate: Flag this share of ordinary images. [default: the bundle's]

    Where it runs:
        precision: Run the network in this precision; float16 needs a GPU.
    """
    arguments = dict(locals())

    from ..models.head.accuracy import describe
    from ..models.head.guard import describe_stops

    with hide_ray_output(ray):
        summary = calibration_jobs.score(**arguments)
    print(
        f"Wrote {out}: {summary.scored} scored, {summary.flagged} of them flagged "
        f"({summary.flagged / summary.scored:.1%}), {summary.failed} unreadable."
    )
    if (accepted := summary.accepted) is not None:
        print(f"Accepted {accepted} ({accepted / summary.scored:.1%}); the rest are for review.")
    for sentence in describe_stops(summary.stops, decides=accepted is not None):
        print(sentence)
    if summary.estimated_accuracy is not None:
        print(f"Estimated accuracy: {describe(summary.estimated_accuracy)}.")
