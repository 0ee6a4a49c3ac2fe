"""Limits that turn an evaluation into a check for CI."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from ...models.base.errors import DataError, SettingsError
from ...models.comparison import WORSE
from ..base.options import option_name
from .measures import Section
from .records import FAR_AWAY

_NO_WORSE = "--no-worse"


class _Gate(NamedTuple):
    figure: str
    path: str  # to it in metrics.json, where * stands for the lowest of all
    needs_labels: bool = True
    largest_limit: float = 1.0


GATES = {
    "min_accuracy": _Gate("accuracy", "methods bundle accuracy value"),
    "max_ece": _Gate("ECE", "methods bundle ece value"),
    "max_nll": _Gate("NLL", "methods bundle nll value", largest_limit=math.inf),
    "max_brier": _Gate("Brier score", "methods bundle brier value", largest_limit=2),
    "min_coverage": _Gate("set coverage", "sets coverage value"),
    "max_error": _Gate("error rate among accepted images", "decision errors value"),
    "max_false_flag_rate": _Gate("false-flag rate", "flag rate value", False),
    "min_auroc": _Gate("lowest AUROC of the --ood sets", "ood * methods bundle auroc", False),
    "max_far_confidence": _Gate(
        "mean confidence on far-away inputs", f"built_in {FAR_AWAY} methods bundle mmc", False
    ),
}


def check_limits(
    limits: Mapping[str, float], *, has_labels: bool, has_ood: bool, has_decision: bool
) -> None:
    """Refuse, before any image is scored, a gate that could not be judged."""
    for name, limit in limits.items():
        largest = GATES[name].largest_limit
        if not (math.isfinite(limit) and 0 <= limit <= largest):
            wanted = f"from 0 to {largest:g}" if math.isfinite(largest) else "of 0 or more"
            hint = ", such as 0.05 for 5%" if largest == 1 else ""
            raise SettingsError(f"{option_name(name)} is {limit:g}. Give a number {wanted}{hint}.")
        if GATES[name].needs_labels and not has_labels:
            raise DataError(
                f"{option_name(name)} needs labels, and --data has none. "
                "Give labelled data, or leave this gate out."
            )
    if "min_auroc" in limits and not has_ood:
        raise SettingsError(
            "--min-auroc judges the --ood sets, and none was given. Add --ood NAME=DATA."
        )
    if "max_error" in limits and not has_decision:
        raise SettingsError(
            "--max-error judges the accepted images, and this bundle makes no decision to accept "
            "or review. Fit it again with `fit --max-error`, or leave this gate out."
        )


def apply_gates(limits: Mapping[str, float], no_worse: bool, metrics: Section) -> list[Section]:
    # Passing would let CI release a bundle that sends every image to review.
    if "max_error" in limits and metrics["decision"]["errors"] is None:
        raise DataError(
            "--max-error cannot be judged: the bundle accepts none of the "
            f"{metrics['data']['labelled']:,} labelled images of --data, and flags "
            f"{metrics['flag']['rate']['value']:.0%} of the data. Give more images like the "
            "validation set, fit again with a larger --max-error, or leave this gate out."
        )
    verdicts = []
    if no_worse:
        worse = sum(row["verdict"] == WORSE for row in metrics["baseline"]["verdicts"])
        verdicts.append(_row(_NO_WORSE, "number of figures worse than the baseline's", 0, worse))
    for name, limit in limits.items():
        gate = GATES[name]
        value = _look_up(metrics, *gate.path.split())
        if value is None:
            raise DataError(
                f"{option_name(name)} cannot be judged: no image that the {gate.figure} needs "
                "could be scored. Leave this gate out, and see the report for the cause."
            )
        verdicts.append(_row(option_name(name), gate.figure, limit, value))
    return verdicts


def as_typed(gate: Section) -> str:
    """The option that asked for a gate."""
    return _NO_WORSE if gate["gate"] == _NO_WORSE else f"{gate['gate']} {gate['limit']:g}"


def _look_up(found: Any, *keys: str) -> Any:
    if found is None or not keys:
        return found
    if keys[0] == "*":
        return min(_look_up(each, *keys[1:]) for each in found.values())
    return _look_up(found[keys[0]], *keys[1:])


def _row(option: str, figure: str, limit: float, value: float) -> Section:
    passed = bool(value >= limit if option.startswith("--min-") else value <= limit)
    return {
        "gate": option,
        "figure": figure,
        "limit": float(limit),
        "value": value,
        "passed": passed,
    }
