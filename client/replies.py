"""What a server answers, other than results. The docs of each route explain the fields."""

from datetime import datetime
from typing import Literal, TypedDict

from ..models.base.choices import Decision, GuardState, Reason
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
    feedback: Literal["missing", "given", "none_of_these"]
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


class Interval(TypedDict):
    value: float
    low: float
    high: float


class MovedClass(TypedDict):
    label: str
    class_index: int
    usual_share: float
    share: float


class ClassMix(TypedDict):
    changed: bool
    moved: list[MovedClass]
    ood_rate_allowance: float


class SourceDrift(TypedDict):
    verdict: Literal["drift", "no_drift", "not_enough_traffic"]
    guard: GuardState
    guard_since: str | None
    images: int
    flags: int
    ood_rate: float | None
    ood_rate_limit: float | None
    false_flag_rate_bound: float
    ood_reasons: dict[Reason, int]
    class_mix: ClassMix | None
    estimated_accuracy: Interval | None
    labels_used: int


class Drift(SourceDrift):
    model: str
    version: str
    window_seconds: int
    false_flag_rate: float
    sources_in_doubt: int
    sources: dict[str, SourceDrift]


class VersionFigures(TypedDict):
    version: str | None
    ood_rate: float | None
    review_rate: float | None
    mean_confidence: float | None
    accuracy: float | None
    ece: float | None


class Differences(TypedDict):
    labels: float | None
    flags: float | None
    decisions: float | None


class Candidate(TypedDict):
    model: str
    verdict: Literal["pass", "fail", "not_enough_traffic"]
    reasons: list[str]
    notes: list[str]
    share: float
    images: int
    dropped: int
    labelled: int
    serving: VersionFigures
    candidate: VersionFigures
    differences: Differences
