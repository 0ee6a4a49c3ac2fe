"""What a server answers, other than results. The docs of each route explain the fields."""

from datetime import datetime
from typing import Literal, TypedDict

from ..models.base.choices import Decision
from ..models.results import Prediction, Problem

KeptFor = Literal["flagged", "sample", "review"]


class Filters(TypedDict, total=False):
    """Which stored images a call is about.

    `kept_for` is "any" by default, and `model`, `version` and `source` are the client's own.
    A time needs its zone.
    """

    kept_for: KeptFor | Literal["any"]
    model: str
    version: str
    source: str  # "" for the images with none
    input: str
    decision: Decision
    feedback: Literal["missing", "given", "none_of_these", "skipped"]
    since: datetime | str
    until: datetime | str
    labelled_since: datetime | str


class StoredImage(TypedDict):
    id: str
    time: str
    source: str | None
    kept_for: list[KeptFor]
    true_label: str | None
    true_class_index: int | None
    none_of_these: bool
    labelled_at: str | None
    labelled_by: str | None
    skipped: bool
    counts_as_sample: bool
    result: Prediction


class ReplacedLabel(TypedDict):
    label: str | None
    labeller: str | None
    labelled_at: str | None


class Receipt(TypedDict):
    id: str
    status: Literal["counted", "repeated", "corrected"]
    label: str | None  # None for "none of these"
    class_index: int | None  # None also for a class that the model lacks
    correct: bool
    model: str
    version: str
    stored: bool
    labelled_at: str | None
    replaced: ReplacedLabel | None


class JobProgress(TypedDict):
    total: int
    done: int


class JobSummary(TypedDict):
    scored: int
    errors: int
    skipped: int
    ood: int
    ood_rate: float | None
    false_flag_rate: float
    mean_confidence: float | None


class Job(TypedDict):
    id: str
    state: Literal["queued", "running", "succeeded", "failed", "cancelled"]
    input: str | None
    model: str
    version: str
    created: str
    started: str | None
    finished: str | None
    expires: str | None
    progress: JobProgress
    summary: JobSummary
    error: Problem | None
