"""Results as Markdown and as JSON values."""

from collections.abc import Sequence
from typing import Any

from ..markdown import table
from .running import Results
from .sets_peer import IMPORT_FAILURE
from .splits import LAC, LAPLACE, MAP, OURS, PAPER, TEMPERATURE, auroc_on, confidence_on
from .targets import judge
from .workloads import NOISE

_CALIBRATORS = (MAP, TEMPERATURE, LAPLACE, OURS)


def markdown(results: Results) -> str:
    converged = results.values[TEMPERATURE, "converged"]
    laplace = "laplace-torch" if results.real_laplace else "our `probit` link, which equals it"
    notes = (
        f"Means over {len(converged)} random halvings of {results.pool_images} images into "
        "validation and test; brackets hold 95% of the splits. The OOD sets are the same in every "
        f"split. {LAPLACE} is last-layer Laplace with its prior tuned on validation NLL, computed "
        f"by {laplace}. netcal reached the best temperature in {converged.sum():.0f} splits"
        + ("." if converged.all() else ", and a direct search stands in for it in the others.")
    )
    confidence = {name: (confidence_on(name), 3) for name in (NOISE, *results.recipe.ood)}
    quality = {
        "Labels that differ": ("labels that differ", 1),
        "NLL": ("NLL", 4),
        "ECE": ("ECE", 4),
        "AURC": ("AURC", 4),
    }
    verdicts = ([t.claim, "met" if t.met else "**missed**", t.evidence] for t in judge(results))
    return "\n\n".join(
        [
            f"## `{results.recipe.source}`",
            notes,
            "### Calibration",
            _figures(results, _CALIBRATORS, quality),
            "### Mean confidence on outliers",
            _figures(results, _CALIBRATORS, confidence),
            "### False flags and prediction sets",
            *_promises(results),
            "### AUROC",
            *_detection(results),
            "### Targets",
            table(["Target", "Verdict", "Measured"], verdicts),
        ]
    )


def record(results: Results) -> dict[str, Any]:
    figures: dict[str, dict[str, Any]] = {}
    for (method, measure), values in results.values.items():
        summary = results.summary(method, measure)._asdict()
        figures.setdefault(method, {})[measure] = summary | {"splits": values.tolist()}
    return {
        "source": results.recipe.source,
        "pool_images": results.pool_images,
        "real_laplace_torch": results.real_laplace,
        "standard_detectors": results.standard,
        "unusable_detectors": results.unusable,
        "targets": [target._asdict() for target in judge(results)],
        "figures": figures,
    }


def _promises(results: Results) -> list[str]:
    columns = {
        "False flags, %": ("false flags", 2),
        "Coverage, %": ("coverage", 2),
        "Set size": ("set size", 2),
        "Empty sets, %": ("empty sets", 2),
    }
    note = f"Over {len(results.values[OURS, 'coverage'])} splits."
    if IMPORT_FAILURE:
        note += f" TorchCP was not run: {IMPORT_FAILURE}."
    return [note, _figures(results, [OURS] if IMPORT_FAILURE else [OURS, LAC], columns)]


def _detection(results: Results) -> list[str]:
    groups = ["near", "mean"] if results.recipe.near else ["mean"]
    columns = {name: (auroc_on(name), 1) for name in (*results.recipe.ood, *groups)}
    ranked = sorted(results.standard, key=lambda m: -results.summary(m, auroc_on("mean")).mean)
    margins = []
    for group in groups:
        for choice, methods in (
            ("without real OOD images", results.standard),
            ("in hindsight, on these sets", results.all_settings),
        ):
            best, measure = results.best(methods, group), auroc_on(group)
            theirs, margin = results.summary(best, measure), results.margin(OURS, best, measure)
            margins.append([group, choice, best, f"{theirs.mean:.1f}", margin.text(2)])
    return [
        _figures(results, [OURS, PAPER, *ranked], columns),
        *(f"{name} cannot be used: {reason}." for name, reason in results.unusable.items()),
        table(["Sets", "Settings chosen", "Best detector", "Its AUROC", "Our margin"], margins),
    ]


def _figures(results: Results, methods: Sequence[str], columns: dict[str, tuple[str, int]]) -> str:
    """`columns` gives the measure and the number of decimals under each heading."""

    def cell(method: str, measure: str, digits: int) -> str:
        measured = (method, measure) in results.values
        return results.summary(method, measure).text(digits) if measured else "–"

    rows = ([m, *(cell(m, *column) for column in columns.values())] for m in methods)
    return table(["Method", *columns], rows)
