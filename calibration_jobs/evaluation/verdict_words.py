"""The verdicts against a baseline, as sentences and as the cells of a table."""

from typing import NamedTuple

from ...models.comparison.findings import BETTER, FIGURES, VERDICTS, WITHIN_NOISE, WORSE, Finding
from ...models.comparison.versions import nearly_worse
from .sections import Section
from .verdicts import as_finding

_NAMED = 6


class VerdictCells(NamedTuple):
    verdict: str
    figure: str
    old: str
    new: str
    change: str
    noise: str


def verdict_cells(row: Section) -> VerdictCells:
    found, form = as_finding(row), FIGURES[row["figure"]].format
    if not found.images:
        return VerdictCells(found.verdict, found.title, "there", "gone", "", "")
    return VerdictCells(
        verdict=found.verdict.replace("_", " "),
        figure=found.title,
        old=format(found.old, form),
        new=format(found.new, form),
        change=format(found.new - found.old, f"+z{form}").replace("%", " pt"),
        noise=_noise(found),
    )


def verdict_sentences(baseline: Section) -> list[str]:
    """What got worse comes first."""
    rows = list(map(as_finding, baseline["verdicts"]))
    old = "{name} {version}".format(**baseline["bundle"])
    by_verdict = {each: [row for row in rows if row.verdict == each] for each in VERDICTS}
    sentences = [f"Nothing is clearly worse than in {old}, of {len(rows)} figures compared."]
    if worse := by_verdict[WORSE]:
        sentences = [f"Worse than {old} in {len(worse)} of {len(rows)} figures: {_listed(worse)}."]
    if better := by_verdict[BETTER]:
        sentences.append(f"Better in {len(better)}: {_listed(better)}.")
    if rest := by_verdict[WITHIN_NOISE]:
        near = nearly_worse(rest)
        watch = f" Watch this one: {near.phrase}, where noise is {_noise(near)}." if near else ""
        sentences.append(f"{len(rest)} of {len(rows)} are within noise.{watch}")
    if not baseline["labelled"]:
        sentences.append(
            "Accuracy, calibration and set coverage are not compared: no image has a label."
        )
    if "accepted" in baseline["new"] and "accepted" not in baseline["old"]:
        sentences.append("Decisions are not compared: only the new bundle makes them.")
    if baseline["over_budget"]:
        sentences.append(
            "It accepts less where the baseline's errors are over budget, which is not worse."
        )
    if sources := baseline["heads_left_out"]:
        names = ", ".join(map(repr, sources[:_NAMED])) + ", …" * (len(sources) > _NAMED)
        sentences.append(
            f"The answers to {names} have changed and are not compared. Give a source's images "
            "with --source, or an export that has them."
        )
    return sentences


def _noise(found: Finding) -> str:
    return "±" + format(found.noise, FIGURES[found.figure].format).replace("%", " pt")


def _listed(rows: list[Finding]) -> str:
    more = f"; and {len(rows) - _NAMED} more" if len(rows) > _NAMED else ""
    return "; ".join(row.phrase for row in rows[:_NAMED]) + more
