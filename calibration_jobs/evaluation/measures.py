"""Curves, intervals and measures of detection, on plain arrays."""

import math
from typing import Any

import numpy as np

from ...models.base.arrays import Bools, Floats
from ...models.comparison.paired import confidence_bins
from ..base.metrics import Outcomes, share_interval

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
