"""The verdicts against a baseline, as sentences and as the cells of a table."""

from typing import NamedTuple

from .noise import FIGURES
from .sections import Section
from .verdicts import BETTER, VERDICTS, WITHIN_NOISE, WORSE, gain

_NAMED = 6


class VerdictCells(NamedTuple):
    verdict: str
    figure: str
    old: str
    new: str
    change: str
    noise: str


def verdict_cells(row: Section) -> VerdictCells:
    form = FIGURES[row["figure"]].format
    return VerdictCells(
        verdict=row["verdict"].replace("_", " "),
        figure=_title(row),
        old=format(row["old"], form),
        new=format(row["new"], form),
        change=format(row["new"] - row["old"], f"+z{form}").replace("%", " pt"),
        noise="±" + format(row["noise"], form).replace("%", " pt"),
    )


def verdict_sentences(baseline: Section) -> list[str]:
    """What got worse comes first."""
    rows, old = baseline["verdicts"], "{name} {version}".format(**baseline["bundle"])
    by_verdict = {each: [row for row in rows if row["verdict"] == each] for each in VERDICTS}
    sentences = [f"Nothing is clearly worse than in {old}, of {len(rows)} figures compared."]
    if worse := by_verdict[WORSE]:
        sentences = [f"Worse than {old} in {len(worse)} of {len(rows)} figures: {_listed(worse)}."]
    if better := by_verdict[BETTER]:
        sentences.append(f"Better in {len(better)}: {_listed(better)}.")
    if rest := by_verdict[WITHIN_NOISE]:
        sentences.append(f"{len(rest)} of {len(rows)} are within noise.{_nearly_worse(rest)}")
    if not baseline["labelled"]:
        sentences.append(
            "Accuracy, calibration and set coverage are not compared: no image has a label that "
            "both bundles know."
        )
    if ("accepted" in baseline["old"]) != ("accepted" in baseline["new"]):
        which = "the baseline" if "accepted" in baseline["old"] else "the new bundle"
        sentences.append(f"Decisions are not compared: only {which} makes them.")
    return sentences


def _title(row: Section) -> str:
    name = f"built-in {row['set']}" if row["built_in"] else row["set"]
    return FIGURES[row["figure"]].title.format(name)


def _phrase(row: Section) -> str:
    cells = verdict_cells(row)
    verb = "rose" if row["new"] > row["old"] else "fell"
    return f"{cells.figure} {verb} from {cells.old} to {cells.new}"


def _listed(rows: list[Section]) -> str:
    more = f"; and {len(rows) - _NAMED} more" if len(rows) > _NAMED else ""
    return "; ".join(map(_phrase, rows[:_NAMED])) + more


def _nearly_worse(rows: list[Section]) -> str:
    """With few images the noise is wide, and a loss that it hides should still be read."""
    for row in rows:
        if -gain(row["figure"], row["old"], row["new"]) > row["noise"] / 2:
            return f" Watch this one: {_phrase(row)}, where noise is {verdict_cells(row).noise}."
    return ""
