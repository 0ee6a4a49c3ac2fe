"""The project's targets, judged on means over splits."""

from collections.abc import Iterator
from typing import NamedTuple

from .running import Results
from .splits import LAPLACE, OURS, TEMPERATURE, auroc_on, confidence_on
from .workloads import NOISE, SETTINGS

_NLL_RATIO = 1.02
_AUROC_MARGIN = 2.5
_NEAR_MARGIN = 1.0
# In points: what tuning and ranking on the same validation images may cost.
_RATE_SLACK = 0.5


class Target(NamedTuple):
    claim: str
    met: bool
    evidence: str


def judge(results: Results) -> list[Target]:
    return [*_calibration(results), *_promises(results), *_detection(results)]


def _calibration(results: Results) -> Iterator[Target]:
    differing = results.values[OURS, "labels that differ"].sum()
    yield Target("No label differs", bool(differing == 0), f"{differing:.0f} in all splits")
    ratio = results.summary(OURS, "NLL").mean / results.summary(TEMPERATURE, "NLL").mean
    claim = f"NLL at most {_NLL_RATIO} × temperature scaling's"
    yield Target(claim, ratio <= _NLL_RATIO, f"{ratio:.4f} ×")
    ours, theirs = results.summary(OURS, "ECE"), results.summary(TEMPERATURE, "ECE")
    claim = "ECE within or below temperature scaling's interval"
    yield Target(claim, ours.mean <= theirs.high, f"{ours.mean:.4f} against {theirs.text(4)}")
    for measure in ("NLL", "ECE"):
        gap = results.margin(OURS, LAPLACE, measure)
        yield Target(f"{measure} no worse than {LAPLACE}", gap.mean <= 0, f"gap {gap.text(4)}")
    if (most := results.recipe.noise_target) is not None:
        noise = results.summary(OURS, confidence_on(NOISE))
        yield Target(f"Confidence on {NOISE} at most {most}", noise.mean <= most, noise.text(3))


def _promises(results: Results) -> Iterator[Target]:
    splits = len(results.values[OURS, "coverage"])
    rate, wanted = results.summary(OURS, "false flags"), 100 * SETTINGS.false_flag_rate
    yield Target(
        f"False flags within {_RATE_SLACK} points of {wanted:g}%",
        abs(rate.mean - wanted) <= _RATE_SLACK,
        f"{rate.mean:.2f}% ± {1.96 * rate.standard_error:.2f} over {splits} splits",
    )
    coverage, wanted = results.summary(OURS, "coverage"), 100 * SETTINGS.coverage
    error = 1.96 * coverage.standard_error
    yield Target(
        f"Coverage at least {wanted:g}%, within the error of the mean",
        coverage.mean + error >= wanted,
        f"{coverage.mean:.2f}% ± {error:.2f} over {splits} splits",
    )


def _detection(results: Results) -> Iterator[Target]:
    best = results.best(results.standard, "mean")
    margin = results.margin(OURS, best, auroc_on("mean"))
    claim = f"Mean AUROC at least {_AUROC_MARGIN:g} points above the best detector"
    yield Target(claim, margin.mean >= _AUROC_MARGIN, f"{margin.text(2)} over {best}")
    if results.recipe.near:
        best = results.best(results.standard, "near")
        margin = results.margin(OURS, best, auroc_on("near"))
        claim = f"Near-OOD AUROC at least {_NEAR_MARGIN:g} point above the best detector"
        yield Target(claim, margin.mean >= _NEAR_MARGIN, f"{margin.text(2)} over {best}")
