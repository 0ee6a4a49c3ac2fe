"""For each model and source: how it is doing, and the one thing to do next."""

import asyncio
import shlex
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal, NamedTuple, get_args
from urllib.parse import urlencode

from pydantic import BaseModel, Field

from ...models.base.choices import GuardState, Reason
from ...models.base.errors import BundleError
from ...models.bundle.bundle import read_manifest
from ...models.bundle.manifest import Manifest
from ...models.head.accuracy import FEWEST_IMAGES, Estimate
from ...models.head.update import labels_wanted
from ...models.predictor import Predictor
from ..base.settings import Settings
from ..inference.guards import Doubt, Guards
from ..registry.catalog import Models
from ..registry.watcher import Rollout
from .candidates import CandidateMonitor, CandidateReport
from .drift import DriftMonitor, estimate, flag_limit
from .flagged.images import FlaggedImages, StoreState
from .flagged.sample import ForUpdate, SampleFigures, SourceSummary
from .metrics import OTHER
from .traffic import Counts, PlotStep, Traffic

# From the worst. The first two are the guard's, and only they stop anything.
Concern = Literal[
    "errors_over_budget",
    "source_changed",
    "low_accuracy",
    "new_class",
    "accepts_nothing",
    "many_flags",
]
_ORDER = (*get_args(Concern), None)

# A week's images show even a harmless change beyond doubt, so a concern needs a large one.
_ACCURACY_LOST = 0.05
_FLAGS_MULTIPLIED = 2
_MANY_IMAGES = 100
_CONFUSIONS = 160  # all of the page's largest matrix
_NOTHING_STORED = SourceSummary([], set(), 0, 0, ForUpdate(), SampleFigures(), {})


class Step(BaseModel):
    kind: Literal["nothing", "turn_on", "wait", "label", "update", "promote", "withdraw"]
    text: str
    details: list[str] = []
    link: str | None = Field(default=None, description="Relative to the server's address.")
    command: str | None = Field(default=None, description="Quoted for a POSIX shell.")


class Confusion(BaseModel):
    label: str | None = Field(description='The true one. Null is "none of these".')
    predicted: str
    images: int


class SourceOverview(BaseModel):
    source: str = Field(description="Empty for the images with none.")
    guard: GuardState
    guard_since: datetime | None
    is_silent: bool = Field(description="In doubt, with no image for a day.")
    concern: Concern | None
    since: datetime | None = Field(description="From when the counts are. Null with no images.")
    images: int
    flags: int
    accepted: int | None = Field(description="Null for a model that makes no decisions.")
    baseline_accepted: float | None = Field(description="The share of its validation images.")
    ood_reasons: dict[Reason, int]
    false_flag_rate: float
    accuracy: Estimate | None
    accuracy_from: Literal["labels", "estimate"]
    baseline_accuracy: float = Field(description="On the validation images of its head.")
    labels: int = Field(description="Of the random sample.")
    accepted_errors: Estimate | None = Field(description="By those labels.")
    max_error: float | None
    new_classes: list[str]
    confusion: list[Confusion] = Field(description=f"The {_CONFUSIONS} commonest pairs.")
    recent_ids: list[str] = Field(description="Of stored images.")
    plot_step_seconds: int | None
    plot: list[PlotStep] = Field(description="The steps with traffic, for up to a week.")
    next_step: Step


class ModelOverview(BaseModel):
    model: str
    version: str | None
    load_errors: list[str]
    max_error: float | None
    candidate: Step | None = Field(description="Where no row of `sources` has the candidate's.")
    total_sources: int = Field(description="Also those past `limit`.")
    sources: list[SourceOverview] = Field(description="The worst first.")


class Overview(BaseModel):
    time: datetime
    store: StoreState | None = Field(description="Null with no --flagged-dir.")
    models: list[ModelOverview] = Field(description="The worst first.")


class _Place(NamedTuple):
    """What a command must name."""

    folder: str
    server: str


class _Source(NamedTuple):
    """What is cheap to know of every source, to find the worst."""

    name: str
    doubt: Doubt | None
    concern: Concern | None
    since: float | None
    counts: Counts
    accepted: int
    stored: SourceSummary
    new_classes: list[str]

    def rank(self) -> tuple[bool, int, float, str]:
        is_silent = bool(self.doubt and self.doubt.is_silent)
        flagged = self.counts.flags / (self.counts.images + FEWEST_IMAGES)
        # Rows with no concern keep their places while the page refreshes.
        return is_silent, _ORDER.index(self.concern), -flagged if self.concern else 0, self.name


@dataclass
class OverviewBuilder:
    """Used from the event loop only."""

    settings: Settings
    models: Models
    guards: Guards
    traffic: Traffic
    drift: DriftMonitor
    flagged: FlaggedImages
    candidates: CandidateMonitor

    async def build(self, server: str, limit: int, *, tells_folders: bool) -> Overview:
        await self.flagged.catch_up()  # Just after a start, only some of the store is read.
        await self.candidates.read_stored_labels()  # so that a verdict here is that of `promote`
        store = self.flagged.state() if self.settings.flagged_dir else None
        models = []
        for rollout in self.models.rollouts():
            folder = self.models.folder(rollout.name) if tells_folders else "MODEL_FOLDER"
            models.append(await self._model(rollout, _Place(folder, server), store, limit))
        return Overview(time=datetime.now(UTC), store=store, models=sorted(models, key=_rank))

    async def _model(
        self, rollout: Rollout, place: _Place, store: StoreState | None, limit: int
    ) -> ModelOverview:
        # On a thread, since with many sources it would hold up predictions.
        stored = await asyncio.to_thread(self.flagged.source_summaries, rollout.name)
        newer = await asyncio.to_thread(_rolled_back, rollout)
        serving, on_trial = rollout.serving, rollout.candidate
        sources = sorted(self._sources(serving, stored), key=_Source.rank) if serving else []
        trial = serving and on_trial and _candidate_step(self.candidates.report(rollout), place)
        candidate, rows = on_trial and on_trial.predictor, []
        for source in sources[:limit]:
            assert serving
            is_changed = candidate and (
                candidate.head_version(source.name) != serving.head_version(source.name)
            )
            step = trial if trial and is_changed else self._step(serving, source, place, store)
            if step.kind == "update":
                step = _instead_of_a_repeat(serving, source, newer) or step
            if trial and step.kind == "update":  # That command would be refused.
                first = "It has enough labels, but a candidate must first be settled."
                step = trial.model_copy(update={"text": f"{first} {trial.text}"})
            rows.append(self._row(serving, source, step))
        is_shown = trial and any(row.next_step.command == trial.command for row in rows)
        return ModelOverview(
            model=rollout.name,
            version=serving and serving.version,
            load_errors=self.models.errors(rollout),
            max_error=serving and serving.manifest.settings.max_error,
            candidate=None if is_shown else trial,
            total_sources=len(sources),
            sources=rows,
        )

    def _sources(
        self, predictor: Predictor, summaries: dict[str, SourceSummary]
    ) -> Iterator[_Source]:
        doubts = self.guards.doubts(predictor)
        for name in {*self.traffic.histories[predictor.name], *doubts, *summaries}:
            doubt, stored = doubts.get(name), summaries.get(name) or _NOTHING_STORED
            since, counts, accepted = self.traffic.recent(predictor, name) or (None, Counts(), 0)
            manifest = predictor.for_source(name).manifest
            new_classes = sorted(stored.new_classes - set(manifest.classes))
            accuracy, concern = stored.sample.accuracy, None
            bound = min(_FLAGS_MULTIPLIED * self.drift.baseline(predictor, name).bound, 1)
            lowest_accuracy = manifest.validation.after.accuracy - _ACCURACY_LOST
            if doubt and doubt.state != "trusted":
                concern = doubt.state
            elif accuracy and accuracy["high"] < lowest_accuracy:
                concern = "low_accuracy"
            elif new_classes:
                concern = "new_class"
            elif manifest.settings.max_error and counts.images >= _MANY_IMAGES and not accepted:
                concern = "accepts_nothing"
            elif counts.flags > flag_limit(counts.images, bound, burst=self.settings.drift_burst):
                concern = "many_flags"
            yield _Source(name, doubt, concern, since, counts, accepted, stored, new_classes)

    def _row(self, predictor: Predictor, source: _Source, step: Step) -> SourceOverview:
        view, counts, doubt = predictor.for_source(source.name), source.counts, source.doubt
        sample, budget = source.stored.sample, view.manifest.settings.max_error
        baseline = self.drift.baseline(predictor, source.name)
        guess = estimate([(counts, baseline)], self.settings.drift_burst)
        has_labels = bool(sample.accuracy and (sample.labelled >= FEWEST_IMAGES or not guess))
        history = self.traffic.histories[predictor.name].get(source.name)
        seconds, points = history.plot(time.time()) if history else (None, [])
        pairs = Counter(source.stored.confusion).most_common(_CONFUSIONS)
        return SourceOverview(
            source=source.name,
            guard=doubt.state if doubt else "trusted",
            guard_since=_time(doubt.since) if doubt else None,
            is_silent=bool(doubt and doubt.is_silent),
            concern=source.concern,
            since=_time(source.since) if source.since else None,
            images=counts.images,
            flags=counts.flags,
            accepted=source.accepted if budget else None,
            baseline_accepted=_baseline_accepted(view),
            ood_reasons=dict(counts.reasons.most_common()),
            false_flag_rate=view.false_flag_rate,
            accuracy=sample.accuracy if has_labels else guess,
            accuracy_from="labels" if has_labels else "estimate",
            baseline_accuracy=view.manifest.validation.after.accuracy,
            labels=sample.labelled,
            accepted_errors=sample.accepted_errors,
            max_error=budget,
            new_classes=source.new_classes,
            confusion=[Confusion(label=a, predicted=b, images=count) for (a, b), count in pairs],
            recent_ids=source.stored.recent_ids,
            plot_step_seconds=seconds,
            plot=points,
            next_step=step,
        )

    def _step(
        self, predictor: Predictor, source: _Source, place: _Place, store: StoreState | None
    ) -> Step:
        if not source.concern:
            return Step(kind="nothing", text="Nothing is needed.")
        if source.name == OTHER:
            text = f"Give this source another name: {OTHER!r} is reserved, and cannot be repaired."
            return Step(kind="turn_on", text=text)
        view = predictor.for_source(source.name)
        wanted = labels_wanted(view.false_flag_rate)
        tally, waiting = source.stored.for_update, source.stored.unlabelled_sample
        if view.manifest.previous_head:  # The labels that made this head would only make it again.
            used = view.manifest.validation.images
            wanted += used if source.concern == "accepts_nothing" else min(used, tally.earlier)
        lacking = tally.lacking(wanted)
        if lacking <= 0:
            classes = [word for name in source.new_classes for word in ("--new-class", name)]
            return Step(
                kind="update",
                text="It has enough labels. Teach the model, which changes no answer yet:",
                command=_command("update", place, "--source", source.name, *classes),
            )
        more = f"{lacking} more" if tally.labels else f"{lacking} images"
        goal = f"With {wanted} labels of its random sample, the model can learn."
        if source.concern in ("source_changed", "many_flags"):
            goal = f"If nothing can be mended at the source, {wanted} labels teach the model."
        if tally.labels + lacking > wanted:
            goal = (
                "Its labels count once at most 1 in 20 of the drawn images has none. "
                f"Skipped or deleted: {tally.unknown} of {tally.labels + tally.unknown}."
            )
        review = _review_link(predictor, source)
        if revisit := tally.to_revisit(wanted):
            text, link = f"Label {revisit} of the skipped", f"{review}&feedback=skipped"
            return Step(kind="label", text=text, details=[goal], link=link)
        if not (waiting or self.settings.sample_rate):
            options = "--sample-rate 0.05" if store else "--flagged-dir FOLDER --sample-rate 0.05"
            text = f"Keep images to label: start the server with {options}."
            return Step(kind="turn_on", text=text, details=[goal])
        if store and store.is_full and not waiting:
            text = "Make room for images to label: raise the store's limits, or export and delete."
            return Step(kind="turn_on", text=text, details=[goal])
        if not waiting:
            text = f"Wait for its next images, and then label {more}."
            return Step(kind="wait", text=text, details=[goal])
        notes = [f"The store has {waiting} so far."] if waiting < lacking else []
        return Step(kind="label", text=f"Label {more}", details=[goal, *notes], link=review)


def _rolled_back(rollout: Rollout) -> list[Manifest]:
    """The stored versions that are newer than the serving one. It reads the disk."""
    found, serving = [], rollout.serving
    for stored in rollout.stored:
        if serving and stored.created > serving.manifest.created.timestamp():
            with suppress(BundleError):
                found.append(read_manifest(stored.folder))
    return found


def _instead_of_a_repeat(serving: Predictor, source: _Source, newer: list[Manifest]) -> Step | None:
    """With no newer label, `update` would only make a head again that was rolled back."""
    for each in newer:
        head = each.heads.get(source.name) if source.name else each
        is_other = each.version_of_head(source.name) != serving.head_version(source.name)
        is_later = head and head.created.timestamp() > source.stored.last_label
        if head and head.previous_head and is_other and is_later:
            why = (
                f"Version {each.version} learnt from them, and is rolled back. "
                "Until you correct or add some, an update would only make it again."
            )
            link = f"{_review_link(serving, source)}&feedback=given"
            return Step(kind="label", text="Check its labels", details=[why], link=link)
    return None


def _review_link(predictor: Predictor, source: _Source) -> str:
    filters = {"model": predictor.name, "source": source.name, "kept_for": "sample"}
    return f"review?{urlencode(filters)}"


def _baseline_accepted(view: Predictor) -> float | None:
    budgets, budget = view.head.budgets, view.manifest.settings.max_error
    shares = budgets.shares[budgets.errors == budget].tolist() if budgets and budget else []
    return shares[0] if shares else None


def _candidate_step(report: CandidateReport, place: _Place) -> Step:
    name = f"The candidate {report.candidate.version or ''}".strip()
    details, promote = [*report.reasons, *report.notes], _command("promote", place)
    if report.verdict == "pass":
        text = f"{name} passes. Let it answer:"
        return Step(kind="promote", text=text, details=details, command=promote)
    if report.verdict == "fail":
        command = shlex.join(["laplace-serve", "withdraw", place.folder])
        text = f"{name} fails, and needs more labels or a new fit. Take it back:"
        return Step(kind="withdraw", text=text, details=details, command=command)
    text = f"{name} has no verdict yet. Once it passes, run:"
    return Step(kind="wait", text=text, details=details, command=promote)


def _command(verb: str, place: _Place, *options: str) -> str:
    return shlex.join(["laplace-serve", verb, place.folder, "--server", place.server, *options])


def _rank(model: ModelOverview) -> tuple[bool, int, str]:
    heard = (_ORDER.index(row.concern) for row in model.sources if not row.is_silent)
    return not model.load_errors, min(heard, default=len(_ORDER)), model.model


def _time(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)
