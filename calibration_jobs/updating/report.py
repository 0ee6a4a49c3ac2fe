"""What an update tells the user: before and after, warnings, and what more labels would bring."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy.special import bdtrc

from ...models.base.backbone import Bools, Ints
from ...models.bundle.manifest import FitSettings, Manifest
from ...models.comparison import WITHIN_NOISE, WORSE, TrialResult, has_random_sample, nearly_worse
from ...models.head.head import NEVER
from ...models.head.update import Trial, labels_wanted
from ..base.metrics import false_flag_interval, share_interval
from ..base.progress import Block, Table, as_html
from ..fitting.calibration import FittedHead
from ..fitting.decision import Ranking
from ..fitting.report import near_chance
from .comparison import Answers, Figures
from .labels import Labelled

_NEARLY_ALL = 0.9
_BY_CHANCE = 0.01
_GOOD_ECE = 0.05
_FORECASTS = (100, 200, 500, 1000, 2000, 5000)  # further labels
_WORTH_LABELLING = 0.1  # a rise in the share that is accepted

_MAX_CLASSES = 20
_MAX_FAULTS = 10
# What `Figures` calls them.
_FIELDS = {"false_flag_rate": "flagged", "accepted_errors": "accepted_error"}


@dataclass(frozen=True, repr=False)
class Recalibration:
    """What `recalibrate` wrote, and how that compares with the old version."""

    manifest: Manifest  # of the new version, for `source`; its `validation` has the warnings
    before: Figures
    after: Figures | None  # on held-out images; None if there are too few to hold any out
    source: str | None  # whose head changed; None for the bundle's own
    trial: Trial  # the answers behind `before` and `after`
    # Numbers of further labels, and about the share that each would let it accept.
    forecast: list[tuple[int, float]]
    verdict: TrialResult | None  # what is worse, if `after` is known

    def describe(self) -> list[Block]:
        """Before and after, as the command prints them.

        Returns:
            Sentences, and tables that have a `header` and `rows`.
        """
        low, high = self.manifest.validation.false_flag_interval
        flag = f"The new flag fires on {low:.2%} to {high:.2%} of images like these."
        blocks: list[Block] = [_figures(self)]
        if self.after is None or self.verdict is None:
            blocks.append(
                "There are too few images or groups to hold any out, so `after` is not known.\n"
                f"Intervals are at 95%. {flag}"
            )
        else:
            blocks += [
                "Intervals are at 95%. For `after`, each image was judged without its own label.\n"
                f"With this many, chance alone gives an ECE of about {self.after.chance_ece:.3f}."
                f"\n{flag}",
                *_classes(self.manifest, self.trial, self.verdict),
                _verdict(self.manifest, self.verdict),
            ]
        forecast = "\n".join(
            f"With {more} more labels of the random sample, it would accept about {share:.0%}."
            for more, share in self.forecast
        )
        return [*blocks, forecast] if forecast else blocks

    def __repr__(self) -> str:
        after = f"{self.after.accuracy:.1%}" if self.after else "unknown"
        source = f" for {self.source!r}" if self.source else ""
        return (
            f"<{type(self).__name__} {self.manifest.name} {self.manifest.version}{source}: "
            f"accuracy {self.before.accuracy:.1%} before, {after} after>"
        )

    def _repr_html_(self) -> str:
        return as_html([repr(self)[1:-1], *self.describe()])


@dataclass(frozen=True, repr=False)
class Update(Recalibration):
    """What `update` wrote, and how that compares with the old version."""

    learnt: bool  # False if the labels showed no gain, and so only calibrated


def forecast(ranking: Ranking, max_error: float | None) -> list[tuple[int, float]]:
    """If the layer learns no more from them, so it errs on the low side."""
    if max_error is None or not ranking.images:
        return []
    best = float(np.sum(ranking.confidence >= ranking.threshold(max_error)) / ranking.images)
    steps = []
    for more in _FORECASTS:
        share = ranking.share_with(ranking.images + more, max_error)
        if share > best + _WORTH_LABELLING:
            best = share
            steps.append((more, share))
    return steps


def label_warnings(
    labelled: Labelled, before: Answers, labels: Ints, is_random: bool, is_fair: bool
) -> Iterator[str]:
    """`labels` are those that calibrated."""
    rate, classes = labelled.manifest.settings.false_flag_rate, labelled.manifest.classes
    if len(labels) < (wanted := labels_wanted(rate)):
        low, high = false_flag_interval(len(labels), rate)
        yield (
            f"{len(labels)} labelled images are too few to calibrate on well: the real false-flag "
            f"rate may lie anywhere from {low:.2%} to {high:.2%}, and the confidence is as unsure. "
            f"Label at least {wanted}."
        )
    if not is_random:
        yield (
            f"Under {labelled.min_images} of the labels are of the random sample. The others were "
            "kept for a reason, or over 1 in 20 were skipped, so they can teach but prove nothing: "
            "the new head accepts no image, and its confidence and flag suit only images like "
            "these. Label the random sample on the server's review page, and its skipped images "
            "too (serve --sample-rate)."
        )
    # A random sample that is all flagged means that all traffic changed, which is no bias.
    elif labelled.doubt and not labelled.is_export and before.flagged.mean() >= _NEARLY_ALL:
        yield (
            "This looks like a set of flagged images, not a random sample: the old version flags "
            f"{before.flagged.mean():.0%} of it. Unless all traffic is now like this, do not "
            "release the new version: its confidence and its flag would be wrong for ordinary "
            "images. Use the export of a server's random sample (serve --sample-rate)."
        )
    elif labelled.doubt:
        yield labelled.doubt
    missing = [classes[at] for at in np.setdiff1d(range(len(classes)), labels).tolist()]
    if missing and len(labels) >= 10 * len(classes):
        yield (
            f"No label is of {', '.join(map(repr, missing[:5]))}{', …' * (len(missing) > 5)}. If "
            "such images still come, nothing here shows how the new head does on them, and the "
            "error budget does not cover them. Label a random sample of all the traffic."
        )
    if not is_fair:
        yield (
            "Nearly all of these images taught the old head, so `before` flatters it. Label some "
            "more to compare the two."
        )


def head_warnings(result: FittedHead, old: FitSettings, is_random: bool) -> Iterator[str]:
    new = result.settings
    if cause := near_chance(result):
        yield f"{cause} The labels are wrong, or the network cannot read these images."
    if is_random and new.max_error and result.fitted.accept_threshold == NEVER:
        yield (
            f"Every image will go to review: {result.ranking.images} different labelled "
            f"images cannot prove that at most {100 * new.max_error:g}% of the accepted ones are "
            "wrong. Label more."
        )
    is_threshold_lost = old.decision_threshold != new.decision_threshold
    if is_threshold_lost or old.max_far_confidence != new.max_far_confidence:
        yield (
            "With more than two classes, the label is the largest logit, and the confidence has no "
            "cap. The binary model's decision threshold and cap no longer apply to this head."
        )


def lost_flag_warnings(old: Manifest, old_flags: Bools, new_flags: Bools) -> Iterator[str]:
    """Any two versions disagree on some of their false flags, so the old must flag far more."""
    rate, count, flags = old.settings.false_flag_rate, len(old_flags), int(old_flags.sum())
    highest_expected = max(old.validation.false_flag_interval[1], min(2 * rate, rate + 0.1))
    if bdtrc(flags - 1, count, highest_expected) < _BY_CHANCE:
        yield (
            f"The old version flags {flags / count:.0%} of these images, and the new one takes "
            f"{1 - new_flags[old_flags].mean():.0%} of those for usual. Images like them will no "
            "longer be flagged or count as drift, and real outliers will be caught less often. "
            "That is right if the change is here to stay. If it is a fault, such as a failing "
            "lamp, mend that and keep the old version."
        )


def poor_calibration_warnings(after: Figures | None) -> Iterator[str]:
    if after is not None and after.ece > max(_GOOD_ECE, 2 * after.chance_ece):
        yield (
            f"The new version is still poorly calibrated: its ECE on held-out images is "
            f"{after.ece:.3f}. Check the labels, and label more images."
        )


def _figures(result: Recalibration) -> Table:
    settings, before, after = result.manifest.settings, result.before, result.after
    # The title, the field of `Figures`, its format, and what it should be.
    measures = [
        ("accuracy", "accuracy", ".1%", ""),
        ("confidence", "mean_confidence", ".1%", "the accuracy"),
        ("ECE", "ece", ".3f", ""),
        ("NLL", "nll", ".3f", ""),
        ("flagged", "flagged", ".1%", f"{100 * settings.false_flag_rate:g}%"),
        ("set coverage", "coverage", ".1%", f"{100 * settings.coverage:g}% or more"),
        ("set size", "set_size", ".2f", ""),
    ]
    if settings.max_error is not None:
        budget = f"{100 * settings.max_error:g}% or less"
        measures.append(("accepted", "accepted", ".1%", ""))
        measures.append(("wrong if accepted", "accepted_error", ".1%", budget))
    findings = result.verdict.findings if result.verdict else []
    marks = {
        _FIELDS.get(f.figure, f.figure): f.verdict for f in findings if f.verdict != WITHIN_NOISE
    }

    def cell(figures: Figures | None, field: str, form: str) -> str:
        if figures is None or (value := getattr(figures, field)) is None:
            return "-"
        return _with_interval(value, figures.intervals[field], form)

    rows = [
        [title, cell(before, field, form), cell(after, field, form), marks.get(field, ""), aim]
        for title, field, form, aim in measures
    ]
    return Table([f"{len(result.trial.labels)} images", "before", "after", "", "aim"], rows)


def _classes(manifest: Manifest, trial: Trial, judged: TrialResult) -> Iterator[Block]:
    """The clearly worse first, and then by the answers that were lost."""
    names, labels = manifest.classes, trial.labels
    clear = (f for f in judged.findings if f.figure == "recall" and f.verdict != WITHIN_NOISE)
    marks = {each.subject.class_name: each.verdict for each in clear}
    images, was, now = (
        np.bincount(labels[rows & (labels >= 0)], None, len(names)).tolist()
        for rows in (True, *(trial.predicted == labels))
    )
    order = sorted(
        np.flatnonzero(images).tolist(),
        key=lambda at: (marks.get(names[at]) != WORSE, now[at] - was[at], now[at] / images[at]),
    )

    def row(at: int) -> list[str]:
        count = images[at]
        shares = (
            _with_interval(right / count, share_interval(right, count), ".0%")
            for right in (was[at], now[at])
        )
        return [names[at], str(count), *shares, marks.get(names[at], "")]

    header = ["class", "images", "right before", "right after", ""]
    yield Table(header, list(map(row, order[:_MAX_CLASSES])))
    if rest := order[_MAX_CLASSES:]:
        count, old, new = (sum(each[at] for at in rest) for each in (images, was, now))
        yield f"The other {len(rest)} classes: {old} of {count} were right, and now {new} are."


def _verdict(manifest: Manifest, judged: TrialResult) -> str:
    if judged.faults:
        lines = ["Verdict: worse than the old version."]
        lines += [f"- {each[0].upper()}{each[1:]}." for each in judged.faults[:_MAX_FAULTS]]
        if more := len(judged.faults[_MAX_FAULTS:]):
            lines.append(f"- There are {more} more.")
        if has_random_sample(manifest):
            lines.append("`promote` will refuse it. Check the labels, or label more images.")
        return "\n".join(lines)
    lines = ["Verdict: nothing is clearly worse."]
    if near := nearly_worse(judged.findings):
        lines.append(f"Watch this one: {near.phrase}.")
    if judged.caution:
        lines.append(f"Look at some of the labels, as {judged.caution}.")
    if judged.doubt:
        lines.append(
            f"`promote` will need live traffic, and not take these labels, as {judged.doubt}."
        )
    return "\n".join(lines)


def _with_interval(value: float, interval: tuple[float, float], form: str) -> str:
    ends = "-".join(
        format(each, form.replace(".1%", ".0%").replace(".3f", ".2f")) for each in interval
    )
    return f"{value:{form}} ({ends.replace('%-', '-')})"
