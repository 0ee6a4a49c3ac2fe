"""Before and after, as tables and sentences for a terminal or a notebook."""

from collections.abc import Iterable, Iterator
from html import escape
from typing import NamedTuple

import numpy as np

from ...models.bundle.manifest import Manifest
from ...models.comparison.findings import WITHIN_NOISE, WORSE
from ...models.comparison.trials import TrialResult, has_random_sample
from ...models.comparison.versions import nearly_worse
from ...models.head.update import Trial
from ..base.metrics import share_interval
from .comparison import Figures

_MOST_CLASSES = 20
_MOST_FAULTS = 10
# What `Figures` calls them.
_FIELDS = {"false_flag_rate": "flagged", "accepted_errors": "accepted_error"}


class Table(NamedTuple):
    header: list[str]
    rows: list[list[str]]


def describe(
    manifest: Manifest,
    before: Figures,
    after: Figures | None,
    trial: Trial,
    judged: TrialResult | None,
) -> Iterator[Table | str]:
    yield _figures(manifest, before, after, len(trial.labels), judged)
    low, high = manifest.validation.false_flag_interval
    flag = f"The new flag fires on {low:.2%} to {high:.2%} of images like these."
    if after is None or judged is None:
        yield (
            "There are too few images or groups to hold any out, so `after` is not known.\n"
            f"Intervals are at 95%. {flag}"
        )
        return
    yield (
        "Intervals are at 95%. For `after`, each image was judged without its own label.\n"
        f"With this many, chance alone gives an ECE of about {after.chance_ece:.3f}.\n{flag}"
    )
    yield from _classes(manifest, trial, judged)
    yield _verdict(manifest, judged)


def as_html(blocks: Iterable[Table | str]) -> str:
    def row(cells: list[str], tag: str) -> str:
        texts = (
            f'<{tag} style="text-align: left; padding-right: 1em">{escape(cell)}</{tag}>'
            for cell in cells
        )
        return f"<tr>{''.join(texts)}</tr>"

    def element(block: Table | str) -> str:
        if isinstance(block, str):
            return f"<p>{'<br>'.join(map(escape, block.splitlines()))}</p>"
        body = "".join(row(cells, "td") for cells in block.rows)
        return f"<table><thead>{row(block.header, 'th')}</thead><tbody>{body}</tbody></table>"

    return "".join(map(element, blocks))


def _figures(
    manifest: Manifest,
    before: Figures,
    after: Figures | None,
    images: int,
    judged: TrialResult | None,
) -> Table:
    settings = manifest.settings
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
        measures += [
            ("accepted", "accepted", ".1%", ""),
            (
                "wrong if accepted",
                "accepted_error",
                ".1%",
                f"{100 * settings.max_error:g}% or less",
            ),
        ]
    findings = judged.findings if judged else []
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
    return Table([f"{images} images", "before", "after", "", "aim"], rows)


def _classes(manifest: Manifest, trial: Trial, judged: TrialResult) -> Iterator[Table | str]:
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
    yield Table(header, list(map(row, order[:_MOST_CLASSES])))
    if rest := order[_MOST_CLASSES:]:
        count, old, new = (sum(each[at] for at in rest) for each in (images, was, now))
        yield f"The other {len(rest)} classes: {old} of {count} were right, and now {new} are."


def _verdict(manifest: Manifest, judged: TrialResult) -> str:
    if judged.faults:
        lines = ["Verdict: worse than the old version."]
        lines += [f"- {each[0].upper()}{each[1:]}." for each in judged.faults[:_MOST_FAULTS]]
        if more := len(judged.faults[_MOST_FAULTS:]):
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
