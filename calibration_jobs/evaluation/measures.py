"""From the records of an evaluation to the sections of metrics.json. docs/evaluate.md lists them.

Shares have exact intervals, and other figures those of a bootstrap. The area under the
risk-coverage curve (AURC) is that of Geifman, Uziel and El-Yaniv (2019), Bias-reduced uncertainty
estimation for deep neural classifiers.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, TypedDict

import numpy as np

from ...models.base.backbone import Bools, Floats, Ints, select
from ...models.base.errors import DataError
from ...models.bundle.manifest import Manifest
from ...models.comparison import confidence_bins
from ...models.head.accuracy import Estimate
from ...models.head.guard import Stop
from ...models.images.reasons import REASONS, reason_mask
from ..base.metrics import Outcomes, auroc, estimate_accuracy, share_interval
from ..base.progress import log
from ..data.dataset import UNLABELLED
from .records import METHODS, Records, Run, ScoredSet

_RESAMPLES = 400
_CURVE_POINTS = 100
_HISTOGRAM_BINS = 30

Section = dict[str, Any]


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


def sections(run: Run) -> Section:
    """All those that one bundle's records give."""
    records, manifest = run.data.records, run.manifest
    labelled, confidence = records.labelled(), records.outcomes("bundle").confidence
    estimator = manifest.accuracy_estimator
    if not (ordinary := records.ordinary()).size:
        raise DataError(f'All of {run.data.dataset.path} is "none of these". Give it as --ood.')
    unusual_set = partial(_unusual_set_section, ordinary, manifest=manifest)
    log.info("Computing figures and intervals on %d images", records.size)
    return {
        "bundle": bundle_section(manifest),
        "data": _source_section(run.data) | {"labelled": labelled.size},
        "methods": _methods_section(labelled),
        "estimated_accuracy": estimate_accuracy(estimator, confidence, records.predicted),
        "decision": _decision_section(records, manifest),
        "stops": run.data.stops,
        "flag": _flag_section(ordinary, manifest),
        "sets": _sets_section(records, manifest),
        "classes": _classes_section(records, manifest.classes, manifest.settings.false_flag_rate),
        "ood": {name: _source_section(s) | unusual_set(s.records) for name, s in run.ood.items()},
        "built_in": {name: unusual_set(each) for name, each in run.built_in.items()},
    }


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


def detection_section(inliers: Records, outliers: Records) -> Section:
    """Outliers are the positive class. There are no figures if all of them overflowed."""
    if not outliers.size:
        return {"images": 0, "flagged": None, "methods": None, "histogram": None}
    methods = {}
    for column, method in enumerate(METHODS):
        scores = [
            each.ood_score if method == "bundle" else -each.top_probability[:, column]
            for each in (inliers, outliers)
        ]
        methods[method] = {
            "mmc": float(outliers.top_probability[:, column].mean()),
            "auroc": auroc(*scores),
            "fpr_at_95_tpr": fpr_at_95_tpr(*scores),
        }
    return {
        "images": outliers.size,
        "flagged": share(outliers.flagged),
        "methods": methods,
        "histogram": histograms(inliers.ood_score, outliers.ood_score),
    }


def _source_section(scored: ScoredSet) -> Section:
    return {
        "path": str(scored.dataset.path),
        "images": scored.records.size,
        "skipped": scored.skipped,
        "ignored": list(scored.dataset.ignored),
    }


def _methods_section(labelled: Records) -> Section | None:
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


def _decision_section(records: Records, manifest: Manifest) -> Section | None:
    if manifest.settings.max_error is None:
        return None
    wrong = (records.predicted != records.label)[records.accepted & (records.label != UNLABELLED)]
    return {
        "promised": manifest.settings.max_error,
        "threshold": manifest.fitted.accept_threshold,
        "accepted": share(records.accepted),
        "labelled": len(wrong),
        "errors": share(wrong) if len(wrong) else None,
    }


def _flag_section(records: Records, manifest: Manifest) -> Section:
    return {
        "promised": manifest.settings.false_flag_rate,
        "promised_interval": list(manifest.validation.false_flag_interval),
        "rate": share(records.flagged),
        "reasons": _reason_counts(records),
    }


def _sets_section(records: Records, manifest: Manifest) -> Section:
    covered = records.labelled().covered
    sizes, counts = np.unique(records.set_size, return_counts=True)
    return {
        "promised": manifest.settings.coverage,
        "coverage": share(covered) if len(covered) else None,
        "mean_size": float(records.set_size.mean()),
        "sizes": dict(zip(map(str, sizes.tolist()), counts.tolist(), strict=True)),
    }


def _classes_section(records: Records, classes: Sequence[str], promised: float) -> list[Section]:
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


def _unusual_set_section(inliers: Records, outliers: Records, manifest: Manifest) -> Section:
    decided = manifest.settings.max_error is not None and outliers.size
    return detection_section(inliers, outliers) | {
        "accepted": share(outliers.accepted) if decided else None,
        "reasons": _reason_counts(outliers),
    }


def share(hits: Bools) -> Section:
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


def bootstrapped(outcomes: Outcomes) -> Section:
    """`calibration` and the AURC, each with the central 95% of its values on resampled images."""
    rng, count = np.random.default_rng(0), len(outcomes.correct)
    ranks = _confidence_ranks(outcomes)

    def figures(rows: Ints) -> dict[str, float]:
        drawn = select(outcomes, rows)
        return calibration(drawn) | {"aurc": float(_risks(ranks[rows], drawn.correct).mean())}

    draws = [figures(rng.integers(count, size=count)) for _ in range(_RESAMPLES)]
    return {
        name: {
            "value": value,
            "interval": np.quantile([draw[name] for draw in draws], [0.025, 0.975]).tolist(),
        }
        for name, value in figures(np.arange(count)).items()
    }


def reliability(outcomes: Outcomes) -> list[Section]:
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


def risk_coverage(outcomes: Outcomes) -> Section:
    """The error rate among the most confident images, against their share."""
    risk, count = _risks(_confidence_ranks(outcomes), outcomes.correct), len(outcomes.correct)
    kept = np.unique(-(-np.arange(1, _CURVE_POINTS + 1) * count // _CURVE_POINTS))
    return {
        "area": float(risk.mean()),
        "coverage": (kept / count).tolist(),
        "risk": risk[kept - 1].tolist(),
    }


def fpr_at_95_tpr(inliers: Floats, outliers: Floats) -> float:
    """The share of inliers above the highest threshold that catches 95% of outliers."""
    caught = math.ceil(95 * len(outliers) / 100)
    return float(np.mean(inliers >= np.sort(outliers)[-caught]))


def histograms(inliers: Floats, outliers: Floats) -> dict[str, list[float]]:
    """Counts on shared bins, even in asinh(score): far inputs score orders of magnitude higher."""
    inside, outside = np.arcsinh(inliers, dtype=np.float64), np.arcsinh(outliers, dtype=np.float64)
    edges = np.histogram_bin_edges(np.concatenate([inside, outside]), _HISTOGRAM_BINS)
    return {
        "edges": np.sinh(edges).tolist(),
        "data": np.histogram(inside, edges)[0].tolist(),
        "ood": np.histogram(outside, edges)[0].tolist(),
    }


def _reason_counts(records: Records) -> dict[str, int]:
    counts = reason_mask(records.reason_strengths[records.flagged]).sum(axis=0)
    return dict(zip(REASONS, counts.tolist(), strict=True))


def _worst_first(row: Section) -> tuple[float, float, float]:
    # By the ends of intervals, so that one unlucky image does not put its class on top.
    surely_flagged = row["flagged"]["interval"][0]
    best_accuracy = row["accuracy"]["interval"][1] if row["accuracy"] else 1.0
    return -surely_flagged * row["overflagged"], best_accuracy, -surely_flagged


def _confidence_ranks(outcomes: Outcomes) -> Ints:
    return np.unique(-outcomes.confidence, return_inverse=True)[1]


def _risks(ranks: Ints, correct: Bools) -> Floats:
    """The error rate among the first 1, 2, … images. Tied ones share their errors evenly."""
    sizes = np.bincount(ranks)
    errors = np.repeat(np.bincount(ranks, ~correct) / np.maximum(sizes, 1), sizes)
    return errors.cumsum() / np.arange(1, len(errors) + 1)
