"""Which labels are a fair sample, and the figures from them. Nothing here reads the disk.

A sampled image counts if nobody chose it: the server drew it and its labeller has got that far, or
it lies in a run that was labelled without gaps. One that counts and has no label is unknown.

The queries, which come first, take the table's lock. Callers of the rest hold it or the folder's.
"""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel, Field
from scipy.special import bdtr

from ....models.base.backbone import Bools, Ints
from ....models.head.accuracy import Estimate
from ..traffic import WEEK
from .records import Entry, Selection, SourceState, Table

SETTLED = -1.0  # as a place: it counts, whatever becomes of the images around it
_SHORTEST_RUN = 20  # of which one may lack a label
_CHANCE = 0.01
_FEWEST_DRAWS = 5  # for a stratum to have a weight of its own
_RECENT_IDS = 8
_Z = 1.96

StateOf = Callable[[str, str], SourceState]  # by model and source


class SampleFigures(BaseModel):
    drawn: int = Field(default=0, description="Sampled images that count: nobody picked them.")
    labelled: int = Field(default=0, description="Those of them with a label.")
    skipped: int = Field(default=0, description="The others: skipped, passed over or deleted.")
    accuracy: Estimate | None = Field(default=None, description="Weighted, with its 95% interval.")
    accepted_errors: Estimate | None = Field(
        default=None, description="The wrong share of the accepted."
    )


class ForUpdate(NamedTuple):
    """Of the images that may certify an update."""

    labels: int = 0
    unknown: int = 0
    skipped: int = 0  # those of the unknown that people can go back to
    earlier: int = 0  # those of the labels that are on an earlier head's answers

    def lacking(self, wanted: int) -> int:
        """Labels of further images, until there are enough and the unknown ones are few."""
        return max(wanted, (_SHORTEST_RUN - 1) * self.unknown) - self.labels

    def to_revisit(self, wanted: int) -> int:
        """How many skipped images need a label, so that the unknown ones cost no further labels."""
        allowed = max(wanted // (_SHORTEST_RUN - 1), (self.labels + self.unknown) // _SHORTEST_RUN)
        return min(max(self.unknown - allowed, 0), self.skipped)


class SourceSummary(NamedTuple):
    """The last two are of its present images."""

    recent_ids: list[str]  # the newest first
    new_classes: set[str]  # that labels name, and the model then lacked
    unlabelled_sample: int
    last_label: float  # when one was last given or corrected
    for_update: ForUpdate
    sample: SampleFigures
    confusion: dict[tuple[str | None, str], int]  # by true and predicted label. None: of no class


def by_source(table: Table, state_of: StateOf, model: str) -> dict[str, SourceSummary]:
    found = {}
    with table.lock:
        waiting = ~(_answered(table) | table["outlived"])
        for rows, state in _each_source(table, state_of, table["model"] == hash(model)):
            sampled = rows[table["sample"][rows]]
            present = _present(table, sampled, state)
            sampled = sampled[table["time"][sampled] >= _last_change(table, sampled, state)]
            drawn = table.at(present[fair(table)[present]])
            named = table.at(rows[table["new_class"][rows]])
            newest = table.at(rows[~table["deleted"][rows]][::-1][:_RECENT_IDS])
            found[table.entries[rows[0]].source] = SourceSummary(
                new_classes={entry.label.code for entry in named if entry.label},
                recent_ids=[entry.id for entry in newest],
                unlabelled_sample=int(np.count_nonzero(waiting[sampled])),
                last_label=float(table["labelled_at"][rows].max()),
                for_update=_for_update(table, sampled, state)[1],
                sample=figures(table, present),
                confusion=Counter((each.label.name, each.guess) for each in drawn if each.label),
            )
    return found


def of_selection(table: Table, state_of: StateOf, selection: Selection) -> SampleFigures:
    """Of each source's present images, as in `by_source`, unless it names a version or a time."""
    with table.lock:
        chosen = table.matching(selection.whole_sample())
        if not (selection.version or selection.since or selection.until):
            for rows, state in _each_source(table, state_of, chosen):
                chosen[np.setdiff1d(rows, _present(table, rows, state))] = False
        return figures(table, np.flatnonzero(chosen))


def by_version(table: Table) -> dict[str, dict[tuple[str, ...], float]]:
    """The value of each gauge, by model and version."""
    found = defaultdict[str, dict[tuple[str, ...], float]](dict)
    with table.lock:
        for of_model in table.grouped(np.flatnonzero(table["sample"]), "model"):
            for rows in table.grouped(of_model, "version"):
                drawn, first = figures(table, rows), table.entries[rows[0]]
                key, labelled = (first.model, first.version), int(table["labelled"][rows].sum())
                found["images"][key] = int((~table["deleted"][rows]).sum())
                found["labelled_images"][key], found["fair_labels"][key] = labelled, drawn.labelled
                if labelled:
                    plain = table["right"][rows].sum() / labelled
                    found["accuracy"][key] = drawn.accuracy["value"] if drawn.accuracy else plain
    return found


def fair_sample(table: Table, model: str) -> list[Entry]:
    """The oldest first, with those that have no label."""
    with table.lock:
        return table.at(table.oldest_first(fair(table) & (table["model"] == hash(model))))


def certifying(table: Table, state_of: StateOf, selection: Selection) -> set[str]:
    """The ids that an export of one model marks as `random_sample`."""
    if selection.picks or selection.feedback not in (None, "given"):
        return set()
    with table.lock:
        sources = _each_source(table, state_of, table.matching(selection.whole_sample()))
        return {entry.id for each in sources for entry in table.at(_for_update(table, *each)[0])}


def for_audit(table: Table) -> tuple[list[Entry], dict[str, bool]]:
    """The accepted images of the sample, and whether each label on one says "wrong".

    Deleted ones are among them, and stand as right. Those that have outlived their neighbours are
    not: they are there only because somebody chose to label them.
    """
    with table.lock:
        accepted = table["sample"] & (table["decision"] == hash("accept"))
        labelled = accepted & table["labelled"]
        ids = [entry.id for entry in table.at(labelled)]
        wrong = dict(zip(ids, (~table["right"][labelled]).tolist(), strict=True))
        return table.at(accepted & ~table["outlived"]), wrong


def fair(table: Table) -> Bools:
    with table.lock:
        if not table.is_judged:
            table["fair"][:], table.is_judged = _judge(table), True
        return table["fair"]


def draw(table: Table, state_of: StateOf, selection: Selection, free: Bools, count: int) -> Ints:
    """In the order of their lots, up to `count` images that are free, and those between them.

    Images that were picked and labelled are drawn like any other, or the rest would be easy.
    """
    sampled = table.matching(selection.whole_sample())
    rows = np.flatnonzero(sampled & (table["place"] == 0) & ~table["outlived"])
    lots = table["lot"][rows]
    if selection.source is not None and len(rows):  # Only images since its change can repair it.
        state = state_of(table.entries[rows[0]].model, selection.source)
        lots += table["time"][rows] < _last_change(table, table.oldest_first(sampled), state)
    chosen = lots[free[rows]]
    if len(chosen) > count:
        is_reached = lots <= np.partition(chosen, count - 1)[count - 1]
        rows, lots = rows[is_reached], lots[is_reached]
    return rows[np.argsort(lots)]


def _each_source(
    table: Table, state_of: StateOf, chosen: Bools
) -> Iterator[tuple[Ints, SourceState]]:
    for rows in table.grouped(table.oldest_first(chosen), "origin"):
        first = table.entries[rows[0]]
        yield rows, state_of(first.model, first.source)


def _present(table: Table, rows: Ints, state: SourceState) -> Ints:
    """Of one source's sample, the serving head's answers since it changed, for a week at most."""
    rows = rows[table["time"][rows] >= max(_last_change(table, rows, state), time.time() - WEEK)]
    return rows[table["head"][rows] == hash(state.head)] if state.head else rows


def _answered(table: Table) -> Bools:
    return table["labelled"] | table["skipped"] | table["deleted"]


def _judge(table: Table) -> Bools:
    place, has_answer = table["place"], _answered(table)
    counts = place == SETTLED
    for rows in table.grouped(np.flatnonzero(place > 0), "drawn_for"):
        reached = place[rows][(has_answer[rows] & table["shown"][rows])].max(initial=0)
        counts[rows] = place[rows] <= reached
    # Where unlabelled images have left the store, what remains only looks like a run.
    undrawn = table["sample"] & (place == 0) & ~table["outlived"]
    if np.count_nonzero(undrawn & has_answer) < _SHORTEST_RUN:
        return counts
    for of_model in table.grouped(table.oldest_first(undrawn), "model"):
        of_sources = [
            each for each in table.grouped(of_model, "source") if len(each) >= _SHORTEST_RUN
        ]
        # Scripts go through one source, or through all together.
        for rows in (of_model, *(each for each in of_sources if len(each) < len(of_model))):
            unpicked = has_answer[rows] & ~table["picked"][rows]
            counts[rows] |= gapless(unpicked)
            # A script that labels all from the first on need not label picked ones again.
            complete = np.logical_and.accumulate(has_answer[rows])
            counts[rows] |= complete & (np.count_nonzero(complete & unpicked) >= _SHORTEST_RUN)
    return counts


def gapless(has_label: Bools) -> Bools:
    """Marks the runs in which at least 19 of 20 images have a label, the others included.

    Labels that were picked, say for wrong answers only, form such runs too by chance. So the more
    often a label follows an image with none, the longer a run must be.
    """
    covered, at = np.zeros(len(has_label), bool), np.flatnonzero(has_label)
    if len(at) < _SHORTEST_RUN:
        return covered
    span = slice(at[0], at[-1] + 1)
    gaps = ~has_label[span]
    if gaps.mean() <= 1 / _SHORTEST_RUN:
        covered[span] = True
        return covered
    gap_rate, length = gaps[1:][gaps[:-1]].mean(), _SHORTEST_RUN
    while length <= len(gaps):
        allowed, run = length // _SHORTEST_RUN, np.ones(length)
        if bdtr(allowed, length, gap_rate) * len(gaps) < _CHANCE:
            starts = np.convolve(gaps, run, "valid") <= allowed
            covered[span] = np.convolve(starts, run) > 0
            break
        length *= 2
    return covered


def figures(table: Table, rows: Ints) -> SampleFigures:
    """Of these sampled images, labelled or not."""
    counts = fair(table)[rows]
    drawn = rows[counts]
    if not len(drawn):
        return SampleFigures()
    weights, unseen = _weights(table, rows, counts)
    known, right = table["labelled"][drawn], table["right"][drawn]
    accepted = table["decision"][rows] == hash("accept")
    among = accepted[counts]
    return SampleFigures(
        drawn=len(drawn),
        labelled=int(known.sum()),
        skipped=int((~known).sum()),
        accuracy=_share(right, known, weights, unseen.sum()),
        accepted_errors=_share(~right[among], known[among], weights[among], unseen[accepted].sum()),
    )


def _last_change(table: Table, rows: Ints, state: SourceState) -> float:
    """From when one source's sampled images, oldest first, are like today's. 0 if all are.

    A repair ends the guard's doubt, but not the change: the labels that made it still count.
    """
    if state.changed_since or not state.is_updated:
        return state.changed_since
    rows = rows[~table["outlived"][rows]]  # Evicted ones may have shown that the change ended.
    changed = rows[table["had_changed"][rows]]
    if not len(changed) or (head := table["head"][changed[-1]]) == hash(state.head):
        return 0
    rows = rows[table["head"][rows] == head]
    to_the_end = rows[np.logical_and.accumulate(table["had_changed"][rows][::-1])[::-1]]
    return float(table["time"][to_the_end[0]]) if len(to_the_end) else 0


def _for_update(table: Table, rows: Ints, state: SourceState) -> tuple[Ints, ForUpdate]:
    """Of one source's sampled images, oldest first, the labelled ones that may certify an update.

    It weighs all alike. So where the source was once sampled faster than of late, only a random
    share of those images counts. And it knows no interval for skipped ones, so they must be few.
    """
    since = _last_change(table, rows, state)
    rows = rows[table["time"][rows] >= since]
    rates = table["rate"][rows]
    earlier = table["time"][rows] < (since or state.doubted_since or math.inf)
    counts = fair(table)[rows]
    if earlier.any():
        second_lot = table["lot"][rows] * 2**16 % 1  # The first has set the order of the draws.
        counts &= ~earlier | (second_lot * rates < rates[earlier][-1])
    rows = rows[counts]
    known = rows[table["labelled"][rows]]
    skipped = np.count_nonzero(table["skipped"][rows] & ~table["deleted"][rows])
    before = np.count_nonzero(table["head"][known] != hash(state.head))
    tally = ForUpdate(len(known), len(rows) - len(known), int(skipped), int(before))
    return known[:0] if tally.lacking(0) > 0 else known, tally


def _weights(table: Table, rows: Ints, counts: Bools) -> tuple[np.ndarray, np.ndarray]:
    """How many live images each drawn one stands for, and each that no drawn one stands for.

    People label one source more than another, so each source and rate gets its true share.
    """
    live = 1 / table["rate"][rows]
    _, stratum, sizes = np.unique(table["stratum"][rows], return_inverse=True, return_counts=True)
    draws = np.maximum(np.bincount(stratum, counts), sizes * counts.mean())
    stratum = np.where(draws >= _FEWEST_DRAWS, np.arange(len(sizes)) + 1, 0)[stratum]
    total, seen = np.bincount(stratum, live), np.bincount(stratum, live * counts)
    weights = live[counts] * total[stratum[counts]] / seen[stratum[counts]]
    return weights, live * (seen[stratum] == 0)


def _share(is_hit: Bools, known: Bools, weights: np.ndarray, unseen: float) -> Estimate | None:
    """Wilson's interval, from "no unknown image is a hit" to "all are"."""
    if not known.any():
        return None
    seen, hits = weights.sum(), weights[known & is_hit].sum()
    draws = seen**2 / np.square(weights).sum()

    def bound(share: float, side: int) -> float:
        spread = math.sqrt(max(share * (1 - share), 0) / draws + _Z**2 / (4 * draws**2))
        return (share + _Z**2 / (2 * draws) + side * _Z * spread) / (1 + _Z**2 / draws)

    value, covered = float(hits / weights[known].sum()), seen / (seen + unseen)
    low = bound(hits / seen, -1) * covered
    high = bound((hits + weights[~known].sum()) / seen, 1) * covered + 1 - covered
    return {
        "value": value,
        "low": float(np.clip(low, 0, value)),
        "high": float(np.clip(high, value, 1)),
    }
