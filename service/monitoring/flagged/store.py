"""The kept images, one record each: what comes in, what makes room, and who labels what.

Every change is made under the folder's lock, after the table has caught up with other replicas.
Queries read the table alone. Methods block unless they say otherwise.
"""

import math
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from pydantic import BaseModel, Field

from ....models.base.backbone import Bools
from ....models.base.errors import SettingsError, quoted
from ...base.errors import InvalidRequestError, ServiceError
from . import sample
from .folder import Folder, entry_of, flush, migrate
from .records import (
    Change,
    Entry,
    LabelConflictError,
    Record,
    Selection,
    SourceState,
    StoreUnavailableError,
    Table,
    TrueLabel,
    UnknownImageError,
    Written,
)
from .sample import SampleFigures, StateOf

_HOLD_SECONDS = 600
_WEEK = 7 * 24 * 3600
_FLUSHING_THREADS = 8
# The marks of an image that is handed out.
_DRAWN, _PICKED = {"is_shown": True, "is_skipped": False}, {"is_picked": True}

Cause = Literal["evicted", "expired", "store_full", "too_large", "slow_disk", "write_failed"]


class Limits(NamedTuple):
    size: int
    images: int
    retention: float | None = None  # None: a week, and labelled images for ever


class FlaggedSummary(BaseModel):
    total: int = Field(description="How many images match.")
    labelled: int = Field(description='Those of them with a label, "none of these" included.')
    correct: int = Field(description="Those whose label is the network's guess.")
    sample: SampleFigures = Field(description="Of that model, version, source and time.")


class Store:
    def __init__(
        self,
        root: Path,
        limits: Limits,
        sample_rate: float = 0,
        state_of: StateOf = lambda model, source: SourceState(),
    ) -> None:
        try:
            root.mkdir(mode=0o700, parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=root).close()
        except OSError as error:
            raise SettingsError(
                f"Flagged images cannot be written to {root}: {error.strerror}. "
                "Give --flagged-dir a writable folder."
            ) from None
        self.limits, self.state_of, self._sample_rate = limits, state_of, sample_rate
        self.table, self.folder = Table(), Folder(root)
        self.dropped, self.set_aside = Counter[Cause](), 0

    def catch_up(self) -> None:
        """With what other replicas have changed."""
        with self._locked():
            pass

    def refresh(self) -> None:
        """Also with what people have changed by hand, and apply the limits."""
        with self._locked():
            self._load(self.folder.names() ^ self.table.ids())
            self._expire()
            self._make_room(0, 0)
            self.set_aside = self.folder.count_set_aside()

    def add(self, record: Record, image: bytes) -> bool:
        """False, and counted, if there is no room for it."""
        text = record.model_dump_json().encode()
        entry = entry_of(record, text, len(image))
        with self._locked():
            if not self._make_room(1, entry.size):
                self.dropped["too_large" if entry.size > self.limits.size else "store_full"] += 1
                return False
            self.folder.add(entry.id, record, text, image)
            self.table.put(entry)
        return True

    def is_full(self) -> bool:
        """Of labelled images, so that one more of their mean size has no room. It never waits."""
        with self.table.lock:
            sizes = self.table["size"][self.table["labelled"]]
        count, size = len(sizes), int(sizes.sum())
        return count > 0 and (count >= self.limits.images or size + size / count > self.limits.size)

    def get(self, id: str) -> Entry | None:
        """It never waits."""
        entry = self.table.get(id)
        return entry if entry and not entry.is_deleted else None

    def select(
        self, selection: Selection, offset: int = 0, limit: int | None = None
    ) -> tuple[list[Entry], int]:
        """The newest first, and how many match. It never waits."""
        with self.table.lock:
            rows = self.table.oldest_first(self.table.images(selection))[::-1]
            return self.table.at(rows[offset:][:limit]), len(rows)

    def counts_as_sample(self, id: str) -> bool:
        with self.table.lock:
            row = self.table.row(id)
            counts = row is not None and sample.fair(self.table)[row] & self.table["labelled"][row]
            return bool(counts)

    def summary(self, selection: Selection) -> FlaggedSummary:
        table = self.table
        with table.lock:
            found, sampled = table.images(selection), table.matching(selection.whole_sample())
            return FlaggedSummary(
                total=int(np.count_nonzero(found)),
                labelled=int(np.count_nonzero(found & table["labelled"])),
                correct=int(np.count_nonzero(found & table["right"])),
                sample=sample.figures(table, np.flatnonzero(sampled)),
            )

    def new_classes(self, selection: Selection) -> set[tuple[str, str]]:
        """Each with its model."""
        with self.table.lock:
            entries = self.table.at(self.table.images(selection) & self.table["new_class"])
        return {(entry.model, entry.label.code) for entry in entries if entry.label}

    def file(self, id: str) -> tuple[Record, bytes] | None:
        """The image with its record. None if it is not here, or no longer."""
        if (entry := self.get(id)) and (record := self.folder.record(entry)):
            with suppress(FileNotFoundError):
                return record, (self.folder.images / id / f"image.{record.suffix}").read_bytes()
        return None

    def set_labels(self, changes: Sequence[Change]) -> list[Written | ServiceError]:
        """In order. A label that is said to be stored outlasts a power cut."""
        with self._locked():
            labels: dict[str, TrueLabel | None] = {}
            outcomes = [self._decide(change, labels) for change in changes]
            failures = self._write_labels(labels)
            return [
                failures.get(change.id) or self._note(change, outcome)
                for change, outcome in zip(changes, outcomes, strict=True)
            ]

    def hand_out(self, selection: Selection, labeller: str, count: int) -> tuple[list[Entry], int]:
        """The next images to label, held for that labeller, and how many lack a label in all."""
        table = self.table
        with self._locked():
            if selection.is_draw:
                self._settle_runs()
            with table.lock:
                waiting = table.images(selection) & ~table["labelled"]
                if selection.feedback != "skipped":
                    # To skip an image among picked ones does not skip it in the sample.
                    waiting &= ~table["skipped"] | (selection.is_draw & (table["place"] == 0))
                is_held = table["held_until"] > time.time()
                is_own = is_held & (table["holder"] == hash(labeller))
                free = waiting & (is_own | ~is_held)
                rows = np.flatnonzero(free & (table["place"] != 0) if selection.is_draw else free)
                order = table["place"][rows] if selection.is_draw else -table["time"][rows]
                handed = table.at(rows[np.lexsort((order, ~is_own[rows]))][:count])
                drawn = self._draw(selection, free, count - len(handed))
            handed += self._place(drawn, labeller, is_finished=not waiting.any())
            how = _DRAWN if selection.is_draw else _PICKED
            return [self._hold(entry, labeller, **how) for entry in handed], int(waiting.sum())

    def skip(self, id: str, labeller: str, *, is_skipped: bool = True) -> bool:
        """Whether the image is here."""
        with self._locked():
            if entry := self.get(id):
                until = 0 if is_skipped else time.time() + _HOLD_SECONDS
                self._mark(entry, is_skipped=is_skipped, holder=labeller, held_until=until)
            return entry is not None

    def delete(self, id: str, most_labels: int | None = None) -> bool:
        """Whether the image was here."""
        with self._locked():
            entry = self.get(id)
            self._delete([entry] if entry else [], most_labels, leaves_gaps=True)
            return entry is not None

    def delete_all(self, selection: Selection, most_labels: int | None = None) -> int:
        if selection.feedback and selection.kept_for in ("sample", "any"):
            raise InvalidRequestError(
                "Deleting from the random sample by its labels would bias it. Leave `feedback` "
                "out, or choose kept_for=flagged or kept_for=review."
            )
        with self._locked():
            with self.table.lock:
                found = self.table.images if selection.picks else self.table.matching
                entries = self.table.at(found(selection))
            self._delete(entries, most_labels, leaves_gaps=selection.picks)
        return sum(not entry.is_deleted for entry in entries)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with self.folder.locked() as changed:
            try:
                if changed is None:
                    migrate(self.folder, self._sample_rate)
                    changed = self.folder.names() | self.table.ids()
                self._load(changed)
            except BaseException:
                self.folder.forget()
                raise
            yield

    def _load(self, ids: set[str]) -> None:
        for id in ids:
            if entry := self.folder.read(id):
                self.table.put(entry)
            else:
                self.table.drop(id)
        if ids:
            self.set_aside = self.folder.count_set_aside()

    def _mark(self, entry: Entry, **marks: Any) -> Entry:
        entry = self.table.get(entry.id) or entry
        changed = entry._replace(marks=entry.marks.model_copy(update=marks))
        if changed.marks != entry.marks:
            self.folder.write_marks(entry.id, changed.marks)
            self.table.put(changed)
        return changed

    def _hold(self, entry: Entry, labeller: str, **marks: Any) -> Entry:
        now, until = time.time(), entry.marks.held_until
        until = until if until > now + _HOLD_SECONDS / 2 else now + _HOLD_SECONDS
        return self._mark(entry, holder=labeller, held_until=until, **marks)

    def _draw(self, selection: Selection, free: Bools, count: int) -> list[tuple[Entry, bool]]:
        """By lot, up to `count` that are free, with those between them and whether each is free.

        Images that were picked and labelled are drawn like any other, or the rest would be easy.
        """
        table = self.table
        if not (selection.is_draw and count):
            return []
        sampled = table.matching(selection.whole_sample())
        rows = np.flatnonzero(sampled & (table["place"] == 0) & ~table["outlived"])
        if not len(rows):
            return []
        lots = table["lot"][rows]
        if selection.source is not None:  # Only images since its change can repair a source.
            state = self.state_of(table.entries[rows[0]].model, selection.source)
            since = sample.last_change(table, table.oldest_first(sampled), state)
            lots = lots + (table["time"][rows] < since)
        chosen = lots[free[rows]]
        if len(chosen) > count:
            is_reached = lots <= np.partition(chosen, count - 1)[count - 1]
            rows, lots = rows[is_reached], lots[is_reached]
        rows = rows[np.argsort(lots)]
        return list(zip(table.at(rows), free[rows].tolist(), strict=True))

    def _place(
        self, drawn: Sequence[tuple[Entry, bool]], labeller: str, *, is_finished: bool
    ) -> list[Entry]:
        """Gives the free ones. Any other counts with the next free one, or else with the last."""
        with self.table.lock:
            last = float(self.table["place"].max(initial=0))
        free, count = [], sum(is_free for _, is_free in drawn)
        for entry, is_free in drawn if count or is_finished else ():
            place = last + min(len(free) + 1, count) if count else sample.SETTLED
            free += [self._mark(entry, place=place, drawn_for=labeller)] * is_free
        return free

    def _decide(
        self, change: Change, labels: dict[str, TrueLabel | None]
    ) -> Written | ServiceError:
        """`labels` gathers what is to be written."""
        id, label, replaces = change
        if not (entry := self.get(id)):
            if label and replaces != "any":  # Its sender saw it here, and means to store a label.
                return UnknownImageError(
                    "The image has been deleted or has expired, so its label is not kept."
                )
            return Written(was_counted=False, is_repeat=False)
        old = labels.get(id, entry.label)
        is_repeat = bool(old and label and old.identity == label.identity)
        is_retry = (is_repeat and old.labeller == label.labeller) if old and label else old == label
        if replaces not in ("any", old and old.time) and not is_retry:
            return _conflict(old)
        if old and label and is_repeat:
            label = replace(label, time=old.time, labeller=old.labeller)
        elif label:
            label = replace(label, time=datetime.now(UTC))
        was_counted = bool(old) or id in labels or self.folder.was_counted(id)
        if old or label:
            labels[id] = label
        return Written(was_counted, is_repeat, label, None if is_repeat else old)

    def _write_labels(self, labels: dict[str, TrueLabel | None]) -> dict[str, ServiceError]:
        if not labels:
            return {}
        for id, label in labels.items():
            if label is None and (entry := self.get(id)) and entry.label:
                self._hold(entry, entry.label.labeller or "")  # Or it may expire at once.
            self.folder.announce(id)
        # A disk flushes several files in the time of one.
        with ThreadPoolExecutor(_FLUSHING_THREADS) as pool:
            writes = {id: pool.submit(self.folder.write_label, id, labels[id]) for id in labels}
        self._load(set(labels))
        flush(self.folder.images)
        return {
            id: StoreUnavailableError(
                f"The label could not be stored ({getattr(error, 'strerror', error)}), and is not "
                "counted. Check the store's volume, and send it again."
            )
            for id, write in writes.items()
            if (error := write.exception())
        }

    def _note(self, change: Change, outcome: Written | ServiceError) -> Written | ServiceError:
        if isinstance(outcome, Written):
            with suppress(OSError):  # On a full disk, this replica's memory has to do.
                is_known, is_same = self.folder.note_feedback(change.id, change.label)
                if is_known and not outcome.was_counted:
                    return outcome._replace(was_counted=True, is_repeat=is_same)
        return outcome

    def _delete(
        self, entries: Sequence[Entry], most_labels: int | None, *, leaves_gaps: bool
    ) -> None:
        labels = sum(entry.label is not None for entry in entries)
        if most_labels is not None and labels > most_labels:
            raise LabelConflictError(
                f"Nothing was deleted: the labels that would go are now {labels}, and max_labels "
                f"is {most_labels}. Look at the images again."
            )
        if leaves_gaps and any("sample" in entry.kept_for for entry in entries):
            self._settle_runs()
        for entry in entries:
            self._remove(entry, leaves_gap=leaves_gaps and "sample" in entry.kept_for)
        self.folder.remove_set_aside({entry.id for entry in entries})
        flush(self.folder.images)

    def _remove(self, entry: Entry, *, leaves_gap: bool) -> None:
        entry = self.table.get(entry.id) or entry
        self.folder.remove(entry.id)  # First, so that a full disk has room for the gap.
        self.table.drop(entry.id)
        if leaves_gap:
            self.table.put(self.folder.add_gap(entry))

    def _settle_runs(self) -> None:
        """A run is known by its images' neighbours, so note it before any goes or is drawn."""
        with self.table.lock:
            in_runs = self.table.at(sample.fair(self.table) & (self.table["place"] == 0))
        for entry in in_runs:
            self._mark(entry, place=sample.SETTLED)

    def _evictable(self) -> Bools:
        table = self.table
        return ~(table["labelled"] | table["deleted"]) & (table["held_until"] <= time.time())

    def _expire(self) -> None:
        table, retention = self.table, self.limits.retention
        with table.lock:
            is_old = table["time"] <= time.time() - (retention or _WEEK)
            if retention is None:
                is_old &= self._evictable() | (table["deleted"] & ~sample.fair(table))
            entries = table.at(table.oldest_first(is_old))
        for entry in entries:
            if retention is None:
                self._evict(entry)
            else:
                self._remove(entry, leaves_gap=False)
            self.dropped["expired"] += not entry.is_deleted

    def _make_room(self, images: int, size: int) -> bool:
        """False if the images that must stay leave too little. Then none goes for a new one."""
        table = self.table
        while True:
            with table.lock:
                loose = self._evictable()
                staying = ~(loose | table["deleted"])
                room = self.limits.images - np.count_nonzero(staying) - images
                space = self.limits.size - int(table["size"] @ staying) - size
                fits = bool(room >= 0 and space >= 0)
                is_crowded = np.count_nonzero(loose) > room
                amounts = np.ones(len(loose), int) if is_crowded else table["size"]
                if (images and not fits) or not loose.any():
                    return fits
                if not is_crowded and amounts @ loose <= space:
                    return True
                # The kind that is furthest over its share gives way: the sample has half.
                sampled = loose & table["sample"]
                flagged = loose & ~sampled & table["flagged"]
                kinds = [(loose & ~sampled & ~flagged, 2), (flagged, 2), (sampled, 1)]
                kind = max(kinds, key=lambda each: (amounts @ each[0]) * each[1])[0]
                entry = table.entries[np.where(kind, table["time"], math.inf).argmin()]
            self._evict(entry)
            self.dropped["evicted"] += 1

    def _evict(self, entry: Entry) -> None:
        """An unlabelled one. The sampled images before it then lack their neighbours."""
        table = self.table
        with table.lock:
            if (row := table.row(entry.id)) is None:
                return
            counts = bool(table["sample"][row] and sample.fair(table)[row])
            before = table["sample"][row] & table["sample"] & ~table["outlived"]
            earlier = table.at(before & (table["time"] < entry.time))
        if counts or earlier:
            self._settle_runs()
        for each in earlier:
            if not self._mark(each, has_outlived=True).marks.place and each.is_deleted:
                self._remove(each, leaves_gap=False)
        if counts:
            self._mark(entry, has_outlived=True)
        self._remove(entry, leaves_gap=counts)


def _conflict(stored: TrueLabel | None) -> LabelConflictError:
    if stored is None:
        return LabelConflictError("Somebody has taken this image's label back. Look at it again.")
    who = quoted(stored.labeller) if stored.labeller else "Somebody"
    what = "none of these" if stored.name is None else stored.name
    return LabelConflictError(
        f"{who} has labelled this image {quoted(what)} meanwhile, and that label stays. "
        "Look at it again before you change it."
    )
