"""What the store knows about its images: each one's records, and the table of them in memory."""

import math
import re
import threading
from dataclasses import dataclass, field
from datetime import datetime
from typing import Annotated, Literal, NamedTuple, Self, get_args

import numpy as np
from pydantic import AwareDatetime, BaseModel, BeforeValidator, ConfigDict, Field

from ....models.base.backbone import Bools, Ints
from ....models.base.choices import Decision
from ....models.io.files import file_kind
from ....models.io.writers import csv_cell, with_missing_fields
from ....models.results import Prediction, read_id
from ...base.errors import ServiceError

KeptFor = Literal["flagged", "sample", "review"]
# The time of the label that the sender of another one saw, or None if they saw none.
Replaces = datetime | Literal["any"] | None

# By the file's content, never by its name. No browser runs a script from any of these.
_FORMATS = {
    "JPEG": ("jpg", "image/jpeg"),
    "PNG": ("png", "image/png"),
    "GIF": ("gif", "image/gif"),
    "WebP": ("webp", "image/webp"),
    "TIFF": ("tif", "image/tiff"),
    "BMP": ("bmp", "image/bmp"),
    "ICO": ("ico", "image/vnd.microsoft.icon"),
    "AVIF": ("avif", "image/avif"),
    "HEIC": ("heic", "image/heic"),
    "JPEG 2000": ("jp2", "image/jp2"),
    "PNM": ("pnm", "image/x-portable-anymap"),
}
_OTHER_FORMAT = ("bin", "application/octet-stream")
MEDIA_TYPES = dict([*_FORMATS.values(), _OTHER_FORMAT])  # by suffix
# What a table of DATA reads as "no label".
_NO_VALUE = {"", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "\\N"}


class StoreOffError(ServiceError):
    code = "flagged_store_off"
    status = 404


class UnknownImageError(ServiceError):
    code = "flagged_not_found"
    status = 404


class MixedExportError(ServiceError):
    code = "mixed_export"
    status = 409


class StoreUnavailableError(ServiceError):
    code = "flagged_store_unavailable"
    status = 503


class LabelConflictError(ServiceError):
    code = "label_conflict"
    status = 409


def suffix_of(image: bytes) -> str:
    return _FORMATS.get(file_kind(image), _OTHER_FORMAT)[0]


def survives_a_table(name: str) -> bool:
    is_inert = csv_cell(name) == name or re.fullmatch(r"[+-]\d+", name) is not None
    return is_inert and name.isprintable() and name == name.strip() and name not in _NO_VALUE


def _no_number(time: object) -> object:
    """Pydantic would read 20260301 as seconds since 1970, and a deletion would take everything."""
    if not (isinstance(time, datetime) or re.match(r"\d{4}-", str(time))):
        raise ValueError("give a time with its zone, as in 2026-03-01T08:00:00Z")
    return time


GivenTime = Annotated[AwareDatetime, Field(strict=False), BeforeValidator(_no_number)]


class Record(BaseModel):
    """record.json, which never changes."""

    time: AwareDatetime
    source: str
    head: str | None = None  # the version of the head that answered; by default the result's
    suffix: str = Field(pattern=f"^({'|'.join(MEDIA_TYPES)})$")
    kept_for: list[KeptFor] = ["flagged"]
    sample_rate: float = Field(default=1.0, gt=0, le=1)  # the chance that it had to be sampled
    source_had_changed: bool = False
    # The store sets aside a record that does not validate, so an older one must.
    result: Annotated[Prediction, BeforeValidator(with_missing_fields)]

    @property
    def file_name(self) -> str:
        return f"image.{self.suffix}"


@dataclass(frozen=True)
class TrueLabel:
    """label.json. It only ever comes from feedback."""

    name: str | None  # None, as is the next, for "none of these"
    class_index: int | None  # None also for a class that the model lacked
    name_is_unique: bool  # among the model's classes
    code: str  # how DATA names the class otherwise: by its id if classes have ids, else its index
    time: datetime | None = field(default=None, compare=False)  # set by the store
    labeller: str | None = field(default=None, compare=False)

    @classmethod
    def of_new_class(cls, name: str) -> Self:
        return cls(name, None, name_is_unique=True, code=name)

    @property
    def is_new_class(self) -> bool:
        return self.name is not None and self.class_index is None

    @property
    def identity(self) -> int | str | None:
        """The same before and after the model has learnt the class."""
        return self.name if self.name_is_unique else self.class_index

    def confirms(self, id: str) -> bool:
        """Whether the prediction with this id was right."""
        predicted = read_id(id)
        return predicted is not None and predicted.class_index == self.class_index


NONE_OF_THESE = TrueLabel(None, None, name_is_unique=True, code="")


class Change(NamedTuple):
    """A label to store, or None to take one back."""

    id: str
    label: TrueLabel | None
    replaces: Replaces = "any"


class Written(NamedTuple):
    was_counted: bool  # by any replica, also if the label was taken back since
    is_repeat: bool
    stored: TrueLabel | None = None  # None if the image is not here
    replaced: TrueLabel | None = None


class Marks(BaseModel, frozen=True):
    """marks.json: how an image came before people. sample.py says what follows from it."""

    holder: str = ""
    held_until: float = 0.0
    is_skipped: bool = False
    is_picked: bool = False  # handed out by a filter, and not drawn
    place: float = 0.0  # in the order of the draws. 0 until it is drawn
    drawn_for: str = ""
    is_shown: bool = False  # A draw also passes images that need no label.
    has_outlived: bool = False  # a later image of the sample
    was_counted: bool = False  # It had a label, which was taken back.


class Entry(NamedTuple):
    """What stays in memory. Of a deleted image of the sample, gap.json keeps the first fields."""

    time: float
    model: str
    version: str
    source: str
    head: str
    decision: Decision | None
    sample_rate: float
    source_had_changed: bool
    lot: float  # random, from 0 to 1

    id: str = ""
    kept_for: tuple[KeptFor, ...] = ("sample",)
    size: int = 0
    input_hash: int = 0
    guess: str = ""
    label: TrueLabel | None = None
    marks: Marks = Marks()

    @classmethod
    def of(cls, record: Record, size: int) -> Self:
        result = record.result
        return cls(
            time=record.time.timestamp(),
            model=result["model"],
            version=result["version"],
            source=record.source,
            head=record.head or result["version"],
            decision=result["decision"],
            sample_rate=record.sample_rate,
            source_had_changed=record.source_had_changed,
            lot=int(result["id"][:8], 16) / 16**8,
            id=result["id"],
            kept_for=tuple(sorted(record.kept_for)),
            size=size,
            input_hash=hash(result["input"]),
            guess=result["label"],
        )

    @property
    def is_deleted(self) -> bool:
        return not self.size

    @property
    def is_right(self) -> bool | None:
        return self.label and self.label.confirms(self.id)


class SourceState(NamedTuple):
    """Of a source, now. The times are 0 for one that is trusted."""

    head: str | None = None
    changed_since: float = 0
    doubted_since: float = 0
    is_updated: bool = False  # Its head was made from another, by labels.


class Selection(BaseModel):
    # A misspelt filter must not widen a deletion to everything.
    model_config = ConfigDict(extra="forbid")

    model: str | None = Field(None, description="Only this model's images.")
    version: str | None = Field(None, description="Only this version's.")
    source: str | None = Field(None, description="Only this source's. Empty: those with none.")
    kept_for: Literal[KeptFor, "any"] = Field("flagged", description="Why the images were kept.")
    since: GivenTime | None = Field(None, description="Only those of this time or later.")
    until: GivenTime | None = Field(None, description="Only those of this time or earlier.")
    feedback: Literal["missing", "given", "none_of_these", "skipped"] | None = Field(
        None, description='Only those with no label, with any, with "none of these", or skipped.'
    )
    input: str | None = Field(None, description="Only those that their caller named so.")
    decision: Decision | None = Field(None, description="Only those with this decision.")
    labelled_since: GivenTime | None = Field(
        None, description="Only those whose label is of this time or later."
    )

    @property
    def picks(self) -> bool:
        """Whether it takes some sampled images of a source and a time, and leaves others."""
        narrow = (self.input, self.decision, self.labelled_since)
        return self.kept_for not in ("sample", "any") or any(each is not None for each in narrow)

    @property
    def is_draw(self) -> bool:
        """Whether it leaves the choice of the next images to the server."""
        is_open = self.feedback in (None, "missing") and not (self.since or self.until)
        return self.kept_for == "sample" and is_open and not self.picks

    def whole_sample(self) -> "Selection":
        """Without the filters that pick."""
        kept = self.model_dump(include={"model", "version", "source", "since", "until"})
        return Selection.model_validate(kept | {"kept_for": "sample"})


def _cells(entry: Entry) -> dict[str, float]:
    """Its row of the table. Names are kept as their hashes."""
    label, marks = entry.label, entry.marks
    return {
        **{name: hash(getattr(entry, name)) for name in ("model", "version", "source", "head")},
        **{kind: kind in entry.kept_for for kind in get_args(KeptFor)},
        "origin": hash((entry.model, entry.source)),
        "time": entry.time,
        "size": entry.size,
        "input": entry.input_hash,
        "decision": hash(entry.decision),
        "rate": entry.sample_rate,
        "had_changed": entry.source_had_changed,
        "stratum": hash(
            (entry.model, entry.head, entry.source, entry.sample_rate, entry.source_had_changed)
        ),
        "lot": entry.lot,
        "deleted": entry.is_deleted,
        "labelled": label is not None,
        "labelled_at": label.time.timestamp() if label and label.time else -math.inf,
        "right": bool(entry.is_right),
        "none_of_these": label == NONE_OF_THESE,
        "new_class": bool(label and label.is_new_class),
        "holder": hash(marks.holder),
        "held_until": marks.held_until,
        "skipped": marks.is_skipped and not label,
        "picked": marks.is_picked,
        "place": marks.place,
        "drawn_for": hash(marks.drawn_for),
        "shown": marks.is_shown,
        "outlived": marks.has_outlived,
        "fair": False,  # sample.py fills it in
    }


class Table:
    """The entries as NumPy columns, so that no query walks over them in Python.

    It changes only under the folder's lock. Who does not hold that holds `lock`, from a mask to its
    last use. Nobody holds `lock` while they wait for a disk.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.entries: list[Entry] = []  # in no order
        self.is_judged = True  # whether the column `fair` is up to date
        self._rows: dict[str, int] = {}
        blank = _cells(Entry(0.0, "", "", "", "", None, 1.0, False, 0.0))
        self._columns = {name: np.full(64, cell) for name, cell in blank.items()}

    def __getitem__(self, column: str) -> np.ndarray:
        return self._columns[column][: len(self.entries)]

    def ids(self) -> set[str]:
        return set(self._rows)

    def row(self, id: str) -> int:
        return self._rows[id]

    def get(self, id: str) -> Entry | None:
        with self.lock:
            return None if (row := self._rows.get(id)) is None else self.entries[row]

    def at(self, rows: Ints | Bools) -> list[Entry]:
        rows = np.flatnonzero(rows) if rows.dtype == bool else rows
        return [self.entries[row] for row in rows.tolist()]

    def put(self, entry: Entry) -> None:
        with self.lock:
            row = self._rows.setdefault(entry.id, len(self.entries))
            if row == len(self._columns["time"]):
                self._columns = {name: np.tile(each, 2) for name, each in self._columns.items()}
            self._note_change(entry, *self.entries[row : row + 1])
            self.entries[row : row + 1] = [entry]
            for name, cell in _cells(entry).items():
                self._columns[name][row] = cell

    def drop(self, id: str) -> None:
        with self.lock:
            if (row := self._rows.pop(id, None)) is None:
                return
            self._note_change(self.entries[row])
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

    def _note_change(self, *entries: Entry) -> None:
        """An image that nobody has touched does not count, and costs no new judgement."""
        for each in entries:
            is_touched = each.label or each.is_deleted or each.marks.place or each.marks.is_skipped
            if is_touched and "sample" in each.kept_for:
                self.is_judged = False
