"""The type of what `evaluate` returns. docs/evaluate.md describes each section."""

from typing import TypedDict

from ...models.head.accuracy import Estimate
from ..base.stops import Stop
from .sections import Section


class Evaluation(TypedDict):
    """The content of metrics.json."""

    generator: str
    format_version: int
    created: str
    passed: bool
    gates: list[Section]
    summary: list[str]
    warnings: list[str]
    bundle: Section
    data: Section
    methods: Section | None  # None for data with no labels
    estimated_accuracy: Estimate | None
    decision: Section | None  # None for a bundle with no --max-error
    stops: list[Stop]
    flag: Section
    sets: Section
    classes: list[Section]
    ood: dict[str, Section]
    built_in: dict[str, Section]
    scale: list[Section]
    baseline: Section | None
