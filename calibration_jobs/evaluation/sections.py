"""From records to the parts of metrics.json."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...models.bundle.manifest import Manifest
from ...models.head.ood.reasons import REASONS, reason_mask
from ..base.metrics import auroc
from . import measures
from .records import METHODS, Records, ScoredSet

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
        method: measures.bootstrapped(each)
        | {
            "accuracy": measures.share(each.correct),
            "reliability": measures.reliability(each),
            "risk_coverage": measures.risk_coverage(each),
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
        "accepted": measures.share(records.accepted),
        "labelled": len(wrong),
        "errors": measures.share(wrong) if len(wrong) else None,
    }


def flag_section(records: Records, manifest: Manifest) -> Section:
    return {
        "promised": manifest.settings.false_flag_rate,
        "promised_interval": list(manifest.validation.false_flag_interval),
        "rate": measures.share(records.flagged),
        "reasons": _reason_counts(records),
    }


def sets_section(records: Records, manifest: Manifest) -> Section:
    covered = records.labelled().covered
    sizes, counts = np.unique(records.set_size, return_counts=True)
    return {
        "promised": manifest.settings.coverage,
        "coverage": measures.share(covered) if len(covered) else None,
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
        methods = {method: measures.calibration(own.outcomes(method)) for method in METHODS}
        flagged = measures.share(own.flagged)
        rows.append(
            {
                "class": classes[index],
                "class_index": index,
                "images": own.size,
                "flagged": flagged,
                "overflagged": flagged["interval"][0] > promised,
                "mean_set_size": float(own.set_size.mean()),
                "accuracy": measures.share(own.predicted == index) if has_labels else None,
                "coverage": measures.share(own.covered) if has_labels else None,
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
            "fpr_at_95_tpr": measures.fpr_at_95_tpr(*scores),
        }
    return {
        "images": unusual.size,
        "flagged": measures.share(unusual.flagged),
        "methods": methods,
        "histogram": measures.histograms(usual.ood_score, unusual.ood_score),
    }


def unusual_set_section(usual: Records, unusual: Records, manifest: Manifest) -> Section:
    decided = manifest.settings.max_error is not None and unusual.size
    return detection_section(usual, unusual) | {
        "accepted": measures.share(unusual.accepted) if decided else None,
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
