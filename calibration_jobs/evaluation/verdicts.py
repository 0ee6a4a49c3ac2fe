"""Each change from the baseline, marked as worse, better or within noise."""

from collections.abc import Iterator

from . import paired
from .changes import BundleAnswers
from .noise import FIGURES, noise, refit_variance
from .paired import Difference
from .records import Records, in_common
from .sections import Section

WORSE, BETTER, WITHIN_NOISE = VERDICTS = ("worse", "better", "within_noise")

_Pair = tuple[Records, Records]  # the old and the new answers to the same images
_Differences = Iterator[tuple[str, Difference]]


def judge_changes(old: BundleAnswers, new: BundleAnswers) -> list[Section]:
    """The worse first, and among them the most important."""
    decide = all(each.manifest.settings.max_error is not None for each in (old, new))
    data = in_common(old.data.records, new.data.records)
    sets = [(name, False, old.ood[name].records, each.records) for name, each in new.ood.items()]
    sets += [(name, True, old.built_in[name], each) for name, each in new.built_in.items()]
    found: list[tuple[str | None, bool, str, Difference]] = [
        (None, False, *each) for each in _on_data(data, decide)
    ]
    for name, built_in, before, after in sets:
        differences = _on_unusual_set(data, in_common(before, after), decide)
        found += [(name, built_in, *each) for each in differences]

    refit, rows = refit_variance(old.manifest, new.manifest), []
    for name, built_in, figure, difference in found:
        margin = noise(figure, difference, refit, len(found))
        rows.append(
            {
                "figure": figure,
                "set": name,
                "built_in": built_in,
                "images": difference.images,
                "old": difference.old,
                "new": difference.new,
                "noise": margin,
                "verdict": _verdict(gain(figure, difference.old, difference.new), margin),
            }
        )
    return sorted(rows, key=_worst_first)


def gain(figure: str, old: float, new: float) -> float:
    """The change, positive if it is for the better."""
    return new - old if FIGURES[figure].higher_is_better else old - new


def _verdict(gained: float, margin: float) -> str:
    if abs(gained) <= margin:
        return WITHIN_NOISE
    return BETTER if gained > 0 else WORSE


def _on_data(data: _Pair, decide: bool) -> _Differences:
    old, new = data
    yield "false_flag_rate", paired.of_means(old.flagged, new.flagged)
    yield "mean_set_size", paired.of_means(old.set_size, new.set_size)
    if decide:
        yield "accepted", paired.of_means(old.accepted, new.accepted)
    judged = (old.label >= 0) & (new.label >= 0)
    if not judged.any():
        return
    old, new = old.select(judged), new.select(judged)
    before, after = old.outcomes("bundle"), new.outcomes("bundle")
    yield "accuracy", paired.of_means(before.correct, after.correct)
    yield "ece", paired.of_ece(before, after)
    yield "nll", paired.of_nll(before, after)
    yield "brier", paired.of_means(before.brier, after.brier)
    yield "coverage", paired.of_means(old.covered, new.covered)
    if old.accepted.any() and new.accepted.any():
        wrong = ~before.correct, ~after.correct
        yield "accepted_errors", paired.of_error_rates(wrong, (old.accepted, new.accepted))


def _on_unusual_set(data: _Pair, unusual: _Pair, decide: bool) -> _Differences:
    old, new = unusual
    if not old.size:
        return
    yield "flagged", paired.of_means(old.flagged, new.flagged)
    usual_scores = data[0].ood_score, data[1].ood_score
    yield "auroc", paired.of_auroc(usual_scores, (old.ood_score, new.ood_score))
    yield "mmc", paired.of_means(old.top_probability[:, -1], new.top_probability[:, -1])
    if decide:
        yield "unusual_accepted", paired.of_means(old.accepted, new.accepted)


def _worst_first(row: Section) -> tuple[int, int, bool, float]:
    importance = list(FIGURES).index(row["figure"])
    size = abs(row["new"] - row["old"])
    return VERDICTS.index(row["verdict"]), importance, row["built_in"], -size
