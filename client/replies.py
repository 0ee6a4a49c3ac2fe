"""What a server answers, other than results. docs/http.md explains the fields."""

from typing import Literal, TypedDict

from ..models.results import Problem


class Receipt(TypedDict):
    id: str
    status: Literal["counted", "repeated", "corrected"]
    label: str | None  # None for "none of these"
    class_index: int | None  # None also for a class that the model lacks
    correct: bool
    model: str
    version: str
    stored: bool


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
