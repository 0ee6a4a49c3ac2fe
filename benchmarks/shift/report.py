"""The results as Markdown, and the targets judged on them."""

from collections.abc import Iterator

from ..markdown import table
from .peers import SOFTMAX, TEMPERATURE
from .running import MAX_ERROR, OURS, SMALL, Results


def markdown(source: str, results: Results) -> str:
    accuracies = list(results.accuracy.values())
    calibration = ([m, *(f"{x:.3f}" for x in row)] for m, row in results.calibration.items())
    decisions = (
        [m, *map(_share, row[:-1]), f"{row.set_size:.1f}"] for m, row in results.decisions.items()
    )
    promises = ([name, *(f"{x:.1%}" for x in row)] for name, row in results.promises.items())
    reasons = (
        [kind, str(row.flagged), f"{row.right:.1%}", f"{row.first:.1%}", f"{row.length:.1f}"]
        for kind, row in results.reasons.items()
    )
    by_set = zip(results.accuracy, accuracies, *results.estimates.values(), strict=True)
    estimates = [[name, *(f"{x:.3f}" for x in values)] for name, *values in by_set]
    estimates.append(
        ["Mean error", "", *(f"{results.estimate_error(m):.3f}" for m in results.estimates)]
    )
    verdicts = ([claim, "met" if met else "**missed**", at] for claim, met, at in _targets(results))
    return "\n\n".join(
        [
            f"## `{source}`",
            f"{len(accuracies)} corrupted sets of {results.scale.images} test images, with a mean "
            f"accuracy of {sum(accuracies) / len(accuracies):.1%}.",
            table(
                [
                    *("Method", "Clean NLL", "Clean ECE", "ECE, mean", "ECE, pooled"),
                    *("Confidence on textures", "on uniform noise"),
                ],
                calibration,
            ),
            f"### Under corruption, with `--max-error {MAX_ERROR}`",
            table(
                [
                    "Method",
                    "Accepted",
                    "Wrong of those",
                    "By confidence alone",
                    "Set coverage",
                    "Set size",
                ],
                decisions,
            ),
            f"### On clean images, with `--max-error {results.scale.promise}`, "
            f"{results.scale.draws} draws",
            table(["Validation set", "Promise held", "Wrong if accepted", "Accepted"], promises),
            "### Accuracy without labels",
            table(["Set", "True", *results.estimates], estimates),
            f"Our interval reaches {results.half_width:.3f} to either side on average.",
            "### Reasons",
            table(["Kind", "Flagged", "Right reason", "In first place", "Reasons each"], reasons),
            "### Targets",
            table(["Target", "Verdict", "Measured"], verdicts),
        ]
    )


def _targets(results: Results) -> Iterator[tuple[str, bool, str]]:
    ours, scaled = results.calibration[OURS], results.calibration[TEMPERATURE]
    small = results.scale == SMALL
    name, ratio, most = ("Pooled", ours.pooled_ece / scaled.pooled_ece, 0.6)
    if small:
        name, ratio, most = ("Mean", ours.mean_ece / scaled.mean_ece, 0.45)
    yield f"{name} ECE at most {most} × temperature scaling's", ratio <= most, f"{ratio:.2f} ×"
    ratio = ours.clean_nll / scaled.clean_nll
    yield "Clean NLL at most 1.02 × temperature scaling's", ratio <= 1.02, f"{ratio:.3f} ×"
    if small:
        errors = results.decisions[OURS].errors
        met = errors is not None and errors <= 0.06
        yield "At most 6% wrong among accepted corrupted images", met, _share(errors)
    for name, promise in results.promises.items():
        yield (
            f"The promise holds in 90% of draws, {name}",
            promise.held >= 0.9,
            _share(promise.held),
        )
    best = min(results.estimate_error(method) for method in results.estimates if method != OURS)
    ratio = results.estimate_error(OURS) / best
    yield "The estimate's error at most 0.7 × the better ATC's", ratio <= 0.7, f"{ratio:.2f} ×"
    inside = results.in_interval
    yield "The interval holds the accuracy of 80% of sets", inside >= 0.8, _share(inside)
    for name in ("textures", "noise"):
        most = 0.35 if small else getattr(results.calibration[SOFTMAX], name)
        mean = getattr(ours, name)
        yield f"Confidence on {name} under {most:.3f}", mean < most, f"{mean:.3f}"
    for kind, row in results.reasons.items():
        yield f"The right reason for 90% of flagged: {kind}", row.right >= 0.9, _share(row.right)


def _share(value: float | None) -> str:
    return "–" if value is None else f"{value:.1%}"
