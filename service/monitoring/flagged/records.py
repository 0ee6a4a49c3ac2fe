"""What the store knows about one image."""

import re
from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import AwareDatetime, BaseModel, BeforeValidator, ConfigDict, Field

from ....models.io.signatures import file_kind
from ....models.io.writers import csv_cell
from ....models.prediction_ids import read_id
from ....models.results import Prediction
from ...base.stored_results import with_missing_fields

KeptFor = Literal["flagged", "sample", "review"]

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


def suffix_of(image: bytes) -> str:
    return _FORMATS.get(file_kind(image), _OTHER_FORMAT)[0]


def survives_a_table(name: str) -> bool:
    is_inert = csv_cell(name) == name or re.fullmatch(r"[+-]\d+", name) is not None
    return is_inert and name.isprintable() and name == name.strip() and name not in _NO_VALUE


class Record(BaseModel):
    """record.json, which never changes."""

    time: AwareDatetime
    source: str
    head: str | None = None  # the version of the head that answered; by default the result's
    suffix: str = Field(pattern=f"^({'|'.join(MEDIA_TYPES)})$")
    # The store deletes a record that does not validate, so an older one must.
    result: Annotated[Prediction, BeforeValidator(with_missing_fields)]


@dataclass(frozen=True)
class TrueLabel:
    """label.json. It only ever comes from feedback."""

    name: str | None  # None, as is the next, for "none of these"
    class_index: int | None  # None also for a class that the model lacked
    name_is_unique: bool  # among the model's classes
    code: str  # how DATA names the class otherwise: by its id if classes have ids, else its index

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


class Earlier(NamedTuple):
    """What feedback a stored image had before it took a label."""

    was_counted: bool  # by any replica, also if the label was taken back since
    label: TrueLabel | None


class Entry(NamedTuple):
    """The little that stays in memory. Entries sort from the oldest."""

    time: float
    id: str
    size: int
    model: str
    version: str
    source: str
    head: str
    is_accepted: bool


class Selection(BaseModel):
    # A misspelt filter must not widen a deletion to everything.
    model_config = ConfigDict(extra="forbid")

    model: str | None = Field(None, description="Only this model's images.")
    version: str | None = Field(None, description="Only this version's.")
    source: str | None = Field(None, description="Only this source's. Empty: those with none.")
    kept_for: Literal[KeptFor, "any"] = Field("flagged", description="Why the images were kept.")
    since: AwareDatetime | None = Field(None, description="Only those of this time or later.")
    until: AwareDatetime | None = Field(None, description="Only those of this time or earlier.")
    feedback: Literal["missing", "given", "none_of_these"] | None = Field(
        None, description='Only those with no label, with any, or with "none of these".'
    )

    def takes(self, entry: Entry) -> bool:
        """By the filters that need no file."""
        return (
            self.model in (None, entry.model)
            and self.version in (None, entry.version)
            and self.source in (None, entry.source)
            and (self.since is None or entry.time >= self.since.timestamp())
            and (self.until is None or entry.time <= self.until.timestamp())
        )

    def takes_label(self, label: TrueLabel | None) -> bool:
        if label is None:
            return self.feedback in (None, "missing")
        return self.feedback in (None, "given") or (
            self.feedback == "none_of_these" and label == NONE_OF_THESE
        )
