"""The kept images, one record each: what comes in, what makes room, and who labels what.

Every change is made under the folder's lock, and waits for the disk. Queries read the table alone.
"""

import math
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from pydantic import BaseModel, Field

from ....models.base.backbone import Bools, Ints
from ....models.base.errors import SettingsError, quoted
from ...base.errors import InvalidRequestError, ServiceError
from ..traffic import WEEK
from . import sample
from .folder import Folder
from .records import (
    Change,
    Entry,
    LabelConflictError,
    Record,
    Selection,
    SourceState,
    StoreUnavailableError,
    TrueLabel,
    UnknownImageError,
    Written,
)
from .sample import SampleFigures, StateOf

_HOLD_SECONDS, _LOCK_SECONDS = 600, 60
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
    sample: SampleFigures = Field(
        description="As on the overview, or of the version or time given."
    )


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
        self.limits, self.state_of, self.folder = limits, state_of, Folder(root, sample_rate)
        self.table, self.dropped = self.folder.table, Counter[Cause]()

    def is_full(self) -> bool:
        """Of labelled images, so that one more of their mean size has no room."""
        with self.table.lock:
            sizes = self.table["size"][self.table["labelled"]]
        count, size = len(sizes), int(sizes.sum())
        return count > 0 and (count >= self.limits.images or size + size / count > self.limits.size)

    def get(self, id: str) -> Entry | None:
        entry = self.table.get(id)
        return entry if entry and not entry.is_deleted else None

    def select(
        self, selection: Selection, offset: int = 0, limit: int | None = None
    ) -> tuple[list[Entry], int]:
        """The newest first, and how many match."""
        with self.table.lock:
            rows = self.table.oldest_first(self.table.images(selection))[::-1]
            return self.table.at(rows[offset:][:limit]), len(rows)

    def counts_as_sample(self, id: str) -> bool:
        with self.table.lock:
            entry = self.table.get(id)
            return bool(entry and entry.label and sample.fair(self.table)[self.table.row(id)])

    def summary(self, selection: Selection) -> FlaggedSummary:
        table = self.table
        with table.lock:
            found = table.images(selection)
            return FlaggedSummary(
                total=int(np.count_nonzero(found)),
                labelled=int(np.count_nonzero(found & table["labelled"])),
                correct=int(np.count_nonzero(found & table["right"])),
                sample=sample.of_selection(table, self.state_of, selection),
            )

    def new_classes(self, selection: Selection) -> set[tuple[str, str]]:
        """Each with its model."""
        with self.table.lock:
            entries = self.table.at(self.table.images(selection) & self.table["new_class"])
        return {(entry.model, entry.label.code) for entry in entries if entry.label}

    def record(self, id: str) -> Record | None:
        """From the disk, as is the next. None if the image is not here, or no longer."""
        return self.folder.record(id) if self.get(id) else None

    def file(self, id: str) -> tuple[Record, bytes]:
        if (record := self.record(id)) and (image := self.folder.image(id, record)):
            return record, image
        raise unknown_image(id)

    def catch_up(self) -> None:
        """With what other replicas have changed. Behind a disk that hangs, it gives up."""
        with self.folder.locked(_LOCK_SECONDS):
            pass

    def refresh(self) -> None:
        """Also with what people have changed by hand, and apply the limits."""
        with self.folder.locked():
            self.folder.rescan()
            self._expire()
            self._make_room(0, 0)

    def add(self, record: Record, image: bytes) -> bool:
        """False, and counted, if there is no room for it."""
        size = len(image) + len(record.model_dump_json().encode())
        with self.folder.locked():
            if not self._make_room(1, size):
                self.dropped["too_large" if size > self.limits.size else "store_full"] += 1
                return False
            self.folder.add(record, image)
        return True

    def set_labels(self, changes: Sequence[Change]) -> list[Written | ServiceError]:
        """In order. A label that is said to be stored outlasts a power cut."""
        with self.folder.locked():
            labels: dict[str, TrueLabel | None] = {}
            outcomes = [self._decide(change, labels) for change in changes]
            failures = self.folder.write_labels(labels)
            return [
                _not_stored(failures[change.id])
                if change.id in failures
                else self._note(change, outcome)
                for change, outcome in zip(changes, outcomes, strict=True)
            ]

    def hand_out(self, selection: Selection, labeller: str, count: int) -> tuple[list[Entry], int]:
        """The next images to label, held for that labeller, and how many lack a label in all."""
        table, is_draw = self.table, selection.is_draw
        with self.folder.locked():
            if is_draw:
                self._settle_runs()
            waiting = table.images(selection) & ~table["labelled"]
            if selection.feedback != "skipped":
                # To skip an image among picked ones does not skip it in the sample.
                waiting &= ~table["skipped"] | (is_draw & (table["place"] == 0))
            is_held = table["held_until"] > time.time()
            is_own = is_held & (table["holder"] == hash(labeller))
            free = waiting & (is_own | ~is_held)
            rows = np.flatnonzero(free & (table["place"] != 0) if is_draw else free)
            order = table["place"][rows] if is_draw else -table["time"][rows]
            handed = table.at(rows[np.lexsort((order, ~is_own[rows]))][:count])
            if is_draw and len(handed) < count:
                rows = sample.draw(table, self.state_of, selection, free, count - len(handed))
                if free[rows].any() or not waiting.any():  # Else others hold all that is left.
                    handed += self._place(rows, free, labeller)
            for entry in handed:
                self._hold(entry, labeller, **(_DRAWN if is_draw else _PICKED))
            return [table.get(entry.id) or entry for entry in handed], int(waiting.sum())

    def skip(self, id: str, labeller: str, *, is_skipped: bool = True) -> None:
        with self.folder.locked():
            if not self.get(id):
                raise unknown_image(id)
            until = 0 if is_skipped else time.time() + _HOLD_SECONDS
            self.folder.mark(id, is_skipped=is_skipped, holder=labeller, held_until=until)

    def delete(self, id: str, most_labels: int | None = None) -> None:
        with self.folder.locked():
            if not (entry := self.get(id)):
                raise unknown_image(id)
            self._delete([entry], most_labels, leaves_gaps=True)

    def delete_all(self, selection: Selection, most_labels: int | None = None) -> int:
        if selection.feedback and selection.kept_for in ("sample", "any"):
            raise InvalidRequestError(
                "Deleting from the random sample by its labels would bias it. Leave `feedback` "
                "out, or choose kept_for=flagged or kept_for=review."
            )
        with self.folder.locked():
            found = self.table.images if selection.picks else self.table.matching
            entries = self.table.at(found(selection))
            self._delete(entries, most_labels, leaves_gaps=selection.picks)
        return sum(not entry.is_deleted for entry in entries)

    def _hold(self, entry: Entry, labeller: str, **marks: Any) -> None:
        now, until = time.time(), entry.marks.held_until
        until = until if until > now + _HOLD_SECONDS / 2 else now + _HOLD_SECONDS
        self.folder.mark(entry.id, holder=labeller, held_until=until, **marks)

    def _place(self, drawn: Ints, free: Bools, labeller: str) -> list[Entry]:
        """Gives the free ones. Any other counts with the next free one, or else with the last."""
        last, count = float(self.table["place"].max(initial=0)), int(free[drawn].sum())
        handed: list[Entry] = []
        for entry, is_free in zip(self.table.at(drawn), free[drawn].tolist(), strict=True):
            place = last + min(len(handed) + 1, count) if count else sample.SETTLED
            self.folder.mark(entry.id, place=place, drawn_for=labeller)
            if is_free:
                handed.append(entry)
        return handed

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
            labels[id] = replace(label, time=old.time, labeller=old.labeller)
        elif label:
            labels[id] = replace(label, time=datetime.now(UTC))
        elif old:
            labels[id] = None
            self._hold(entry, old.labeller or "", was_counted=True)  # Or it may expire at once.
        was_counted = bool(old) or entry.marks.was_counted
        return Written(was_counted, is_repeat, labels.get(id), None if is_repeat else old)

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
        # These go last, since they need writes, for which the others may make room on a full disk.
        gaps = {entry.id for entry in entries if leaves_gaps and "sample" in entry.kept_for}
        for id in {entry.id for entry in entries} - gaps:
            self.folder.remove(id, leaves_gap=False)
        if gaps:
            self._settle_runs()
        for id in gaps:
            self.folder.remove(id, leaves_gap=True)
        self.folder.finish_deletion({entry.id for entry in entries})

    def _settle_runs(self) -> None:
        """A run is known by its images' neighbours, so note it before any goes or is drawn."""
        for entry in self.table.at(sample.fair(self.table) & (self.table["place"] == 0)):
            self.folder.mark(entry.id, place=sample.SETTLED)

    def _evictable(self) -> Bools:
        table = self.table
        return ~(table["labelled"] | table["deleted"]) & (table["held_until"] <= time.time())

    def _expire(self) -> None:
        table, retention = self.table, self.limits.retention
        is_old = table["time"] <= time.time() - (retention or WEEK)
        if retention is None:
            is_old &= self._evictable() | (table["deleted"] & ~sample.fair(table))
        sampled = table.oldest_first(is_old & table["sample"])  # Last, as in `_delete`.
        for entry in table.at(is_old & ~table["sample"]) + table.at(sampled):
            if retention is None:
                self._evict(entry)
            else:
                self.folder.remove(entry.id, leaves_gap=False)
            self.dropped["expired"] += not entry.is_deleted

    def _make_room(self, images: int, size: int) -> bool:
        """False if the images that must stay leave too little. Then none goes for a new one."""
        table = self.table
        while True:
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
            self._evict(table.entries[np.where(kind, table["time"], math.inf).argmin()])
            self.dropped["evicted"] += 1

    def _evict(self, entry: Entry) -> None:
        """An unlabelled one. The sampled images before it then lack their neighbours."""
        table, counts = self.table, False
        if "sample" in entry.kept_for and table.get(entry.id):
            counts = bool(sample.fair(table)[table.row(entry.id)])
            earlier = table.at(table["sample"] & ~table["outlived"] & (table["time"] < entry.time))
            if counts or earlier:
                self._settle_runs()
            for each in earlier + [entry] * counts:
                self.folder.mark(each.id, has_outlived=True)
            for each in table.at(table["deleted"] & table["outlived"] & (table["place"] == 0)):
                self.folder.remove(each.id, leaves_gap=False)
        self.folder.remove(entry.id, leaves_gap=counts)


def unknown_image(id: str) -> UnknownImageError:
    return UnknownImageError(
        f"No flagged image has the id {quoted(id)}. It may have expired or been deleted. "
        "GET /v1/flagged lists what there is."
    )


def _not_stored(error: BaseException) -> StoreUnavailableError:
    return StoreUnavailableError(
        f"The label could not be stored ({getattr(error, 'strerror', error)}), and is not counted. "
        "Check the store's volume, and send it again."
    )


def _conflict(stored: TrueLabel | None) -> LabelConflictError:
    if stored is None:
        return LabelConflictError("Somebody has taken this image's label back. Look at it again.")
    who = quoted(stored.labeller) if stored.labeller else "Somebody"
    what = "none of these" if stored.name is None else stored.name
    return LabelConflictError(
        f"{who} has labelled this image {quoted(what)} meanwhile, and that label stays. "
        "Look at it again before you change it."
    )
