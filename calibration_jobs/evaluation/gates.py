"""Limits that turn an evaluation into a check for CI."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from ...models.base.errors import DataError, SettingsError
from ...models.comparison import WORSE
from ..base.options import option_name, unknown_option
from .measures import Section
from .records import FAR_AWAY

NO_WORSE = "--no-worse"


class Gate(NamedTuple):
    figure: str
    read: Callable[[Section], float | None]
    needs_labels: bool = True
    largest_limit: float = 1.0


def _of_bundle(name: str) -> Callable[[Section], float | None]:
    return lambda metrics: metrics["methods"] and metrics["methods"]["bundle"][name]["value"]


def _coverage(metrics: Section) -> float | None:
    coverage = metrics["sets"]["coverage"]
    return coverage and coverage["value"]


def _accepted_errors(metrics: Section) -> float:
    decision = metrics["decision"]
    # Passing would let CI release a bundle that sends every image to review.
    if decision["errors"] is None:
        raise DataError(
            "--max-error cannot be judged: the bundle accepts none of the "
            f"{metrics['data']['labelled']:,} labelled images of --data, and flags "
            f"{metrics['flag']['rate']['value']:.0%} of the data. Give more images like the "
            "validation set, fit again with a larger --max-error, or leave this gate out."
        )
    return decision["errors"]["value"]


def _lowest_auroc(metrics: Section) -> float:
    return min(each["methods"]["bundle"]["auroc"] for each in metrics["ood"].values())


def _far_confidence(metrics: Section) -> float | None:
    methods = metrics["built_in"][FAR_AWAY]["methods"]
    return methods and methods["bundle"]["mmc"]


GATES = {
    "min_accuracy": Gate("accuracy", _of_bundle("accuracy")),
    "max_ece": Gate("ECE", _of_bundle("ece")),
    "max_nll": Gate("NLL", _of_bundle("nll"), largest_limit=math.inf),
    "max_brier": Gate("Brier score", _of_bundle("brier"), largest_limit=2),
    "min_coverage": Gate("set coverage", _coverage),
    "max_error": Gate("error rate among accepted images", _accepted_errors),
    "max_false_flag_rate": Gate("false-flag rate", lambda m: m["flag"]["rate"]["value"], False),
    "min_auroc": Gate("lowest AUROC of the --ood sets", _lowest_auroc, False),
    "max_far_confidence": Gate("mean confidence on far-away inputs", _far_confidence, False),
}


def check_limits(
    limits: Mapping[str, float], *, has_labels: bool, has_ood: bool, has_decision: bool
) -> None:
    """Refuse, before any image is scored, a gate that could not be judged."""
    for name, limit in limits.items():
        if name not in GATES:
            raise unknown_option("evaluate", name, [*GATES, "no_worse"])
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


def apply_gates(limits: Mapping[str, float], metrics: Section) -> list[Section]:
    verdicts = []
    for name, limit in limits.items():
        gate = GATES[name]
        value = gate.read(metrics)
        if value is None:
            raise DataError(
                f"{option_name(name)} cannot be judged: no image that the {gate.figure} needs "
                "could be scored. Leave this gate out, and see the report for the cause."
            )
        passed = value >= limit if name.startswith("min_") else value <= limit
        verdicts.append(
            {
                "gate": option_name(name),
                "figure": gate.figure,
                "limit": float(limit),
                "value": value,
                "passed": bool(passed),
            }
        )
    return verdicts


def check_no_worse(*, has_baseline: bool) -> None:
    if not has_baseline:
        raise SettingsError(
            f"{NO_WORSE} compares with an older bundle, and none was given. "
            "Add --baseline BUNDLE, or leave this gate out."
        )


def no_worse_gate(metrics: Section) -> Section:
    worse = sum(row["verdict"] == WORSE for row in metrics["baseline"]["verdicts"])
    return {
        "gate": NO_WORSE,
        "figure": "number of figures worse than the baseline's",
        "limit": 0.0,
        "value": worse,
        "passed": not worse,
    }


def as_typed(gate: Section) -> str:
    """The option that asked for a gate."""
    return NO_WORSE if gate["gate"] == NO_WORSE else f"{gate['gate']} {gate['limit']:g}"
