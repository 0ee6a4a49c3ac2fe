"""The commands that run a bundle over a data set: `evaluate` and `score`."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from .. import calibration_jobs
from ..models.base.choices import Precision
from ..models.base.errors import SettingsError
from .options import DATA_FORMS, HARDWARE, BundleArgument, Device, Engine, Ray, Source, option
from .output import hide_ray_output, print_table

# 1 is an error and 2 a wrong command line, so CI can tell a poor model from a broken job.
GATE_MISSED = 3

_gate = partial(option, panel="Gates")


def evaluate(
    context: typer.Context,
    bundle: BundleArgument,
    data: Annotated[
        Path,
        option(
            "Measure on these ordinary images, which neither training nor the fit used: "
            f"{DATA_FORMS}. Without labels, the accuracy is only estimated, and calibration and "
            "coverage are not measured."
        ),
    ],
    out: Annotated[
        Path,
        option(
            "Write metrics.json and report.html to this folder. Only an earlier evaluation's "
            "files are replaced. The report holds thumbnails and file names."
        ),
    ],
    ood: Annotated[
        list[str] | None,
        option(
            "Also measure on this named set of images that should be flagged. Its labels are "
            "ignored. The option may be repeated.",
            metavar="NAME=DATA",
        ),
    ] = None,
    baseline: Annotated[
        Path | None,
        option("Score the same images with this older bundle, and show what got worse."),
    ] = None,
    source: Source = None,
    no_worse: Annotated[
        bool, _gate("Require that no figure is worse than --baseline's beyond noise.", "--no-worse")
    ] = False,
    min_accuracy: Annotated[
        float | None, _gate("Require at least this accuracy. It needs labels.")
    ] = None,
    max_ece: Annotated[
        float | None, _gate("Allow at most this expected calibration error. It needs labels.")
    ] = None,
    max_nll: Annotated[
        float | None, _gate("Allow at most this negative log-likelihood. It needs labels.")
    ] = None,
    max_brier: Annotated[
        float | None, _gate("Allow at most this Brier score, from 0 to 2. It needs labels.")
    ] = None,
    min_coverage: Annotated[
        float | None,
        _gate("Require that this share of prediction sets holds the true class. It needs labels."),
    ] = None,
    max_error: Annotated[
        float | None,
        _gate(
            "Allow at most this share of accepted images to be wrong. It needs labels, and a "
            "bundle from `fit --max-error`."
        ),
    ] = None,
    max_false_flag_rate: Annotated[
        float | None, _gate("Allow at most this share of --data to be flagged.")
    ] = None,
    min_auroc: Annotated[
        float | None,
        _gate("Require at least this AUROC on each --ood set. The built-in sets do not count."),
    ] = None,
    max_far_confidence: Annotated[
        float | None, _gate("Allow at most this mean confidence on noise that is scaled by 2000.")
    ] = None,
    device: Device = "auto",
    engine: Engine = "auto",
) -> None:
    """Measure a bundle on new data, and write metrics.json and an HTML report.

    The exit status is 3 if a gate is missed, 1 for an error, and 2 for a wrong command line.
    Shares run from 0 to 1. A gate judges the value and not its interval, so leave room for noise.
    """
    from ..calibration_jobs.evaluation.gates import as_typed

    arguments: dict[str, Any] = context.params | {"ood": _named_sets(ood or [])}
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
    context: typer.Context,
    bundle: BundleArgument,
    data: Annotated[Path, typer.Argument(help=f"Score one image, or {DATA_FORMS}.")],
    out: Annotated[
        Path,
        option(
            "Write the results to this .jsonl, .csv or .parquet file. Parquet needs the extra "
            "`parquet`."
        ),
    ],
    top_k: Annotated[int, option("List this many of the likeliest classes in `top`.")] = 5,
    false_flag_rate: Annotated[
        float | None, option("Flag this share of ordinary images.", default="the bundle's")
    ] = None,
    source: Source = None,
    device: Device = "auto",
    engine: Engine = "auto",
    precision: Annotated[
        Precision, option("Run the network in this precision; float16 needs a GPU.", panel=HARDWARE)
    ] = "float32",
    ray: Ray = None,
) -> None:
    """Score images into a file, one row each, in input order.

    The fields are those of the HTTP answer. An unreadable image gets a row with `error`.
    """
    from ..models.head.accuracy import describe
    from ..models.head.guard import describe_stops

    with hide_ray_output(ray):
        summary = calibration_jobs.score(**context.params)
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
