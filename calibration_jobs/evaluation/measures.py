"""Curves, intervals and measures of detection, on plain arrays.

From records to the parts of metrics.json.

The type of what `evaluate` returns. docs/evaluate.md describes each section.
"""

import math
from collections.abc import Sequence
from typing import Any, TypedDict

import numpy as np

from ...models.base.backbone import Bools, Floats
from ...models.bundle.manifest import Manifest
from ...models.comparison import confidence_bins
from ...models.head.accuracy import Estimate
from ...models.head.reasons import REASONS, reason_mask
from ..base.metrics import Outcomes, Stop, auroc, share_interval
from .records import METHODS, Records, ScoredSet

_RESAMPLES = 400
_CURVE_POINTS = 100
_HISTOGRAM_BINS = 30


def share(hits: Bools) -> dict[str, Any]:
    """How often something happened, with its exact (Clopper–Pearson) 95% interval."""
    count, total = int(hits.sum()), len(hits)
    return {"value": count / total, "interval": list(share_interval(count, total)), "count": count}


def calibration(outcomes: Outcomes) -> dict[str, float]:
    return {
        "accuracy": float(outcomes.correct.mean()),
        "mean_confidence": float(outcomes.confidence.mean()),
        "nll": outcomes.nll(),
        "brier": float(outcomes.brier.mean()),
        "ece": outcomes.ece(),
    }


def bootstrapped(outcomes: Outcomes) -> dict[str, Any]:
    """Each figure of `calibration`, with the central 95% of its values on resampled images."""
    rng, count = np.random.default_rng(0), len(outcomes.correct)
    draws = []
    for _ in range(_RESAMPLES):
        rows = rng.integers(count, size=count)
        draws.append(calibration(outcomes._make(part[rows] for part in outcomes)))
    return {
        name: {
            "value": value,
            "interval": np.quantile([draw[name] for draw in draws], [0.025, 0.975]).tolist(),
        }
        for name, value in calibration(outcomes).items()
    }


def reliability(outcomes: Outcomes) -> list[dict[str, Any]]:
    """The bins of the ECE that hold any image."""
    bins = confidence_bins(outcomes.confidence)
    return [
        {
            "images": int(rows.sum()),
            "confidence": float(outcomes.confidence[rows].mean()),
            "accuracy": float(outcomes.correct[rows].mean()),
        }
        for rows in (bins == number for number in np.unique(bins))
    ]


def risk_coverage(outcomes: Outcomes) -> dict[str, Any]:
    """The error rate among the most confident images. Tied images share their errors evenly."""
    _, tie, sizes = np.unique(-outcomes.confidence, return_inverse=True, return_counts=True)
    errors = np.repeat(np.bincount(tie, ~outcomes.correct) / sizes, sizes)
    count = len(errors)
    risk = errors.cumsum() / np.arange(1, count + 1)
    kept = np.unique(-(-np.arange(1, _CURVE_POINTS + 1) * count // _CURVE_POINTS))
    return {
        "area": float(risk.mean()),
        "coverage": (kept / count).tolist(),
        "risk": risk[kept - 1].tolist(),
    }


def fpr_at_95_tpr(usual: Floats, unusual: Floats) -> float:
    """The share of usual images above the highest threshold that catches 95% of unusual ones."""
    caught = math.ceil(95 * len(unusual) / 100)
    return float(np.mean(usual >= np.sort(unusual)[-caught]))


def histograms(usual: Floats, unusual: Floats) -> dict[str, list[float]]:
    """Counts on shared bins, even in asinh(score): far inputs score orders of magnitude higher."""
    inside, outside = np.arcsinh(usual, dtype=np.float64), np.arcsinh(unusual, dtype=np.float64)
    edges = np.histogram_bin_edges(np.concatenate([inside, outside]), _HISTOGRAM_BINS)
    return {
        "edges": np.sinh(edges).tolist(),
        "data": np.histogram(inside, edges)[0].tolist(),
        "ood": np.histogram(outside, edges)[0].tolist(),
    }


Section = dict[str, Any]


def bundle_section(manifest: Manifest) -> Section:
    return {
        "name": manifest.name,
        "version": manifest.version,
        "created": manifest.created.isoformat(timespec="seconds"),
        "classes": len(manifest.classes),
        "preprocessing": manifest.preprocessing.describe(),
        "validation_images": manifest.validation.images,
        "provenance": manifest.provenance,
        "settings": manifest.settings.model_dump(mode="json"),
        "fitted": manifest.fitted.model_dump(mode="json"),
        "warnings": list(manifest.validation.warnings),
    }


def source_section(scored: ScoredSet) -> Section:
    return {
        "path": str(scored.dataset.path),
        "images": scored.records.size,
        "skipped": scored.skipped,
        "ignored": list(scored.dataset.ignored),
    }


def methods_section(labelled: Records) -> Section | None:
    if not labelled.size:
        return None
    outcomes = {method: labelled.outcomes(method) for method in METHODS}
    return {
        method: bootstrapped(each)
        | {
            "accuracy": share(each.correct),
            "reliability": reliability(each),
            "risk_coverage": risk_coverage(each),
        }
        for method, each in outcomes.items()
    }


def decision_section(records: Records, manifest: Manifest) -> Section | None:
    if manifest.settings.max_error is None:
        return None
    wrong = records.accepted_errors()
    return {
        "promised": manifest.settings.max_error,
        "threshold": manifest.fitted.accept_threshold,
        "accepted": share(records.accepted),
        "labelled": len(wrong),
        "errors": share(wrong) if len(wrong) else None,
    }


def flag_section(records: Records, manifest: Manifest) -> Section:
    return {
        "promised": manifest.settings.false_flag_rate,
        "promised_interval": list(manifest.validation.false_flag_interval),
        "rate": share(records.flagged),
        "reasons": _reason_counts(records),
    }


def sets_section(records: Records, manifest: Manifest) -> Section:
    covered = records.labelled().covered
    sizes, counts = np.unique(records.set_size, return_counts=True)
    return {
        "promised": manifest.settings.coverage,
        "coverage": share(covered) if len(covered) else None,
        "mean_size": float(records.set_size.mean()),
        "sizes": dict(zip(map(str, sizes.tolist()), counts.tolist(), strict=True)),
    }


def classes_section(records: Records, classes: Sequence[str], promised: float) -> list[Section]:
    """By true class, or by predicted class if no image has a label. The worst come first."""
    has_labels = bool((records.label >= 0).any())
    groups = records.label if has_labels else records.predicted
    rows = []
    for index in np.unique(groups[groups >= 0]).tolist():
        own = records.select(np.flatnonzero(groups == index))
        methods = {method: calibration(own.outcomes(method)) for method in METHODS}
        flagged = share(own.flagged)
        rows.append(
            {
                "class": classes[index],
                "class_index": index,
                "images": own.size,
                "flagged": flagged,
                "overflagged": flagged["interval"][0] > promised,
                "mean_set_size": float(own.set_size.mean()),
                "accuracy": share(own.predicted == index) if has_labels else None,
                "coverage": share(own.covered) if has_labels else None,
                "methods": methods if has_labels else None,
            }
        )
    return sorted(rows, key=_worst_first)


def detection_section(usual: Records, unusual: Records) -> Section:
    """Unusual images are the positive class. There are no figures if all of them overflowed."""
    if not unusual.size:
        return {"images": 0, "flagged": None, "methods": None, "histogram": None}
    methods = {}
    for column, method in enumerate(METHODS):
        scores = [
            each.ood_score if method == "bundle" else -each.top_probability[:, column]
            for each in (usual, unusual)
        ]
        methods[method] = {
            "mmc": float(unusual.top_probability[:, column].mean()),
            "auroc": auroc(*scores),
            "fpr_at_95_tpr": fpr_at_95_tpr(*scores),
        }
    return {
        "images": unusual.size,
        "flagged": share(unusual.flagged),
        "methods": methods,
        "histogram": histograms(usual.ood_score, unusual.ood_score),
    }


def unusual_set_section(usual: Records, unusual: Records, manifest: Manifest) -> Section:
    decided = manifest.settings.max_error is not None and unusual.size
    return detection_section(usual, unusual) | {
        "accepted": share(unusual.accepted) if decided else None,
        "reasons": _reason_counts(unusual),
    }


def _reason_counts(records: Records) -> dict[str, int]:
    counts = reason_mask(records.reason_strengths[records.flagged]).sum(axis=0)
    return dict(zip(REASONS, counts.tolist(), strict=True))


def _worst_first(row: Section) -> tuple[float, float, float]:
    # By the ends of intervals, so that one unlucky image does not put its class on top.
    surely_flagged = row["flagged"]["interval"][0]
    best_accuracy = row["accuracy"]["interval"][1] if row["accuracy"] else 1.0
    return -surely_flagged * row["overflagged"], best_accuracy, -surely_flagged


class Evaluation(TypedDict):
    """The content of metrics.json."""

    generator: str
    format_version: int
    created: str
    passed: bool
    gates: list[Section]
    summary: list[str]
    warnings: list[str]
    bundle: Section
    data: Section
    methods: Section | None  # None for data with no labels
    estimated_accuracy: Estimate | None
    decision: Section | None  # None for a bundle with no --max-error
    stops: list[Stop]
    flag: Section
    sets: Section
    classes: list[Section]
    ood: dict[str, Section]
    built_in: dict[str, Section]
    scale: list[Section]
    baseline: Section | None
