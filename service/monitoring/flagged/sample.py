"""Which labels are a fair sample, and the figures from them. Callers hold the table's lock.

A sampled image counts if nobody chose it: the server drew it and its labeller has got that far, or
it lies in a run that was labelled without gaps. One that counts and has no label is unknown.

The store's entries in memory, as NumPy columns, so that no query walks over them in Python.
"""

import math
import threading
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from pydantic import BaseModel, Field
from scipy.special import bdtr

from ....models.base.backbone import Bools, Ints
from ....models.head.accuracy import Estimate
from .records import NONE_OF_THESE, Entry, Selection, Standing

# Names are kept as their hashes.
_COLUMNS: dict[str, tuple[type, Callable[[Entry], Any]]] = {
    "time": (float, lambda e: e.time),
    "size": (int, lambda e: e.size),
    "model": (int, lambda e: hash(e.model)),
    "version": (int, lambda e: hash(e.version)),
    "source": (int, lambda e: hash(e.source)),
    "head": (int, lambda e: hash(e.head)),
    "input": (int, lambda e: e.input_hash),
    "decision": (int, lambda e: hash(e.decision)),
    "flagged": (bool, lambda e: "flagged" in e.kept_for),
    "sample": (bool, lambda e: "sample" in e.kept_for),
    "review": (bool, lambda e: "review" in e.kept_for),
    "rate": (float, lambda e: e.sample_rate),
    "had_changed": (bool, lambda e: e.source_had_changed),
    "stratum": (
        int,
        lambda e: hash((e.model, e.head, e.source, e.sample_rate, e.source_had_changed)),
    ),
    "lot": (float, lambda e: e.lot),
    "deleted": (bool, lambda e: e.is_deleted),
    "labelled": (bool, lambda e: e.label is not None),
    "labelled_at": (
        float,
        lambda e: e.label.time.timestamp() if e.label and e.label.time else -math.inf,
    ),
    "right": (bool, lambda e: bool(e.is_right)),
    "none_of_these": (bool, lambda e: e.label == NONE_OF_THESE),
    "new_class": (bool, lambda e: bool(e.label and e.label.is_new_class)),
    "answer": (int, lambda e: hash((e.label and e.label.name, e.guess))),
    "holder": (int, lambda e: hash(e.marks.holder)),
    "held_until": (float, lambda e: e.marks.held_until),
    "skipped": (bool, lambda e: e.marks.is_skipped and not e.label),
    "picked": (bool, lambda e: e.marks.is_picked),
    "place": (float, lambda e: e.marks.place),
    "drawn_for": (int, lambda e: hash(e.marks.drawn_for)),
    "shown": (bool, lambda e: e.marks.is_shown),
    "outlived": (bool, lambda e: e.marks.has_outlived),
    "fair": (bool, lambda e: False),  # sample.py fills it in
}


class Table:
    """Hold `lock` from a mask to its last use. Nobody holds it while they wait for a disk."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.entries: list[Entry] = []  # in no order
        self.sources = Counter[tuple[str, str]]()  # images, by model and source
        self.is_judged = True  # whether the column `fair` is up to date
        self._rows: dict[str, int] = {}
        self._columns = {name: np.zeros(64, kind) for name, (kind, _) in _COLUMNS.items()}

    def __getitem__(self, column: str) -> np.ndarray:
        return self._columns[column][: len(self.entries)]

    def ids(self) -> set[str]:
        with self.lock:
            return set(self._rows)

    def row(self, id: str) -> int | None:
        return self._rows.get(id)

    def get(self, id: str) -> Entry | None:
        with self.lock:
            return None if (row := self._rows.get(id)) is None else self.entries[row]

    def at(self, rows: Ints | Bools) -> list[Entry]:
        rows = np.flatnonzero(rows) if rows.dtype == bool else rows
        return [self.entries[row] for row in rows.tolist()]

    def put(self, entry: Entry) -> None:
        with self.lock:
            self.drop(entry.id)
            row = self._rows[entry.id] = len(self.entries)
            if row == len(self._columns["time"]):
                self._columns = {name: np.tile(each, 2) for name, each in self._columns.items()}
            self.entries.append(entry)
            for name, (_, value) in _COLUMNS.items():
                self._columns[name][row] = value(entry)
            self._count(entry, 1)

    def drop(self, id: str) -> None:
        with self.lock:
            if (row := self._rows.pop(id, None)) is None:
                return
            self._count(self.entries[row], -1)
            last = self.entries.pop()
            if last.id != id:
                self.entries[row], self._rows[last.id] = last, row
                for column in self._columns.values():
                    column[row] = column[len(self.entries)]

    def matching(self, selection: Selection) -> Bools:
        """With the gaps that deleted images have left."""
        found = np.ones(len(self.entries), bool)
        for name in ("model", "version", "source", "input", "decision"):
            if (wanted := getattr(selection, name)) is not None:
                found &= self[name] == hash(wanted)
        if selection.kept_for != "any":
            found &= self[selection.kept_for]
        if selection.since:
            found &= self["time"] >= selection.since.timestamp()
        if selection.until:
            found &= self["time"] <= selection.until.timestamp()
        if selection.labelled_since:
            found &= self["labelled_at"] >= selection.labelled_since.timestamp()
        if selection.feedback == "missing":
            found &= ~self["labelled"]
        elif selection.feedback:
            found &= self["labelled" if selection.feedback == "given" else selection.feedback]
        return found

    def images(self, selection: Selection) -> Bools:
        return self.matching(selection) & ~self["deleted"]

    def oldest_first(self, chosen: Bools) -> Ints:
        rows = np.flatnonzero(chosen)
        return rows[np.argsort(self["time"][rows], kind="stable")]

    def grouped(self, rows: Ints, column: str) -> list[Ints]:
        """Each group keeps the order of `rows`."""
        rows = rows[np.argsort(self[column][rows], kind="stable")]
        values = self[column][rows]
        return np.split(rows, np.flatnonzero(values[1:] != values[:-1]) + 1) if len(rows) else []

    def _count(self, entry: Entry, step: int) -> None:
        marks = entry.marks
        if "sample" in entry.kept_for and (
            entry.label or entry.is_deleted or marks.place or marks.is_skipped
        ):
            self.is_judged = False
        if not entry.is_deleted:
            self.sources[entry.model, entry.source] += step
            if not self.sources[entry.model, entry.source]:
                del self.sources[entry.model, entry.source]


SETTLED = -1.0  # as a place: it counts, whatever becomes of the images around it
_SHORTEST_RUN = 20  # of which one may lack a label
_CHANCE = 0.01
_FEWEST_DRAWS = 5  # for a stratum to have a weight of its own
_Z = 1.96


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
    """The last two are of the serving head's answers, since the source last changed."""

    recent_ids: list[str]  # the newest first
    new_classes: set[str]  # that labels name, and the model then lacked
    unlabelled_sample: int
    for_update: ForUpdate
    sample: SampleFigures
    confusion: dict[tuple[str | None, str], int]  # by true and predicted label. None: of no class


def fair(table: Table) -> Bools:
    if not table.is_judged:
        table["fair"][:], table.is_judged = _judge(table), True
    return table["fair"]


def answered(table: Table) -> Bools:
    return table["labelled"] | table["skipped"] | table["deleted"]


def _judge(table: Table) -> Bools:
    place, has_answer = table["place"], answered(table)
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


def last_change(table: Table, rows: Ints, standing: Standing) -> float:
    """From when one source's sampled images, oldest first, are like today's. 0 if all are.

    A repair ends the guard's doubt, but not the change: the labels that made it still count.
    """
    if standing.changed_since or not standing.is_updated:
        return standing.changed_since
    rows = rows[~table["outlived"][rows]]  # Evicted ones may have shown that the change ended.
    changed = rows[table["had_changed"][rows]]
    if not len(changed) or (head := table["head"][changed[-1]]) == hash(standing.head):
        return 0
    rows = rows[table["head"][rows] == head]
    to_the_end = rows[np.logical_and.accumulate(table["had_changed"][rows][::-1])[::-1]]
    return float(table["time"][to_the_end[0]]) if len(to_the_end) else 0


def for_update(table: Table, rows: Ints, standing: Standing) -> tuple[Ints, ForUpdate]:
    """Of one source's sampled images, oldest first, the labelled ones that may certify an update.

    It weighs all alike. So where the source was once sampled faster than of late, only a random
    share of those images counts. And it knows no interval for skipped ones, so they must be few.
    """
    since = last_change(table, rows, standing)
    rows = rows[table["time"][rows] >= since]
    rates = table["rate"][rows]
    earlier = table["time"][rows] < (since or standing.doubted_since or math.inf)
    counts = fair(table)[rows]
    if earlier.any():
        second_lot = table["lot"][rows] * 2**16 % 1  # The first has set the order of the draws.
        counts &= ~earlier | (second_lot * rates < rates[earlier][-1])
    rows = rows[counts]
    known = rows[table["labelled"][rows]]
    skipped = np.count_nonzero(table["skipped"][rows] & ~table["deleted"][rows])
    before = np.count_nonzero(table["head"][known] != hash(standing.head))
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
