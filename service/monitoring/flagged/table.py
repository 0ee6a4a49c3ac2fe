"""The store's entries in memory, as NumPy columns, so that no query walks over them in Python."""

import math
import threading
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

from ....models.base.arrays import Bools, Ints
from .records import NONE_OF_THESE, Entry, Selection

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
