"""Keeps a tally for each model's candidate, and reports it in JSON and as metrics."""

import asyncio
from collections.abc import Iterator
from typing import get_args

import numpy as np
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from ....models.predictor import Predictor
from ...base.errors import EngineDownError, NoCandidateError
from ...inference.guards import Guards, SourceKey
from ...inference.observations import Compared, Comparison, Pair
from ...registry.catalog import Models
from ...registry.rollout import Rollout
from ..flagged.images import FlaggedImages
from ..metrics.families import counter, gauge
from ..source_labels import OTHER, SourceLabels
from .report import CandidateReport, Differences, VersionFigures, share
from .tally import Tally
from .verdict import Judgement, Sources, Verdict, fails_often, judge

_LABELS = ("model", "version", "candidate")
_ROLES = ("serving", "candidate")


class CandidateMonitor(Collector):
    """Used from the event loop only. A tally starts again when either version changes."""

    def __init__(
        self, models: Models, guards: Guards, sources: SourceLabels, flagged: FlaggedImages
    ) -> None:
        self._models, self._guards, self._sources, self._flagged = models, guards, sources, flagged
        self._tallies: dict[Compared, Tally] = {}
        self._reading: asyncio.Task[None] | None = None
        self._labelled_meanwhile = set[str]()

    def compare(self, compared: Compared, pair: Comparison) -> None:
        if tally := self._tallies.get(compared) or self._follow_models().get(compared):
            if isinstance(pair, Pair):
                tally.add(pair)
            elif pair == "failed":
                tally.failed += 1
            else:
                tally.dropped += 1

    def label(self, id: str, class_index: int | None, name: str | None) -> None:
        """None stands for none of the classes."""
        self._note_change(id)
        for tally in self._tallies.values():
            tally.label(id, class_index, name)

    def unlabel(self, id: str) -> None:
        self._note_change(id)
        for tally in self._tallies.values():
            tally.unlabel(id)

    async def read_stored_labels(self) -> None:
        """Take in what other replicas have labelled, corrected or taken back."""
        if self._reading:  # It may have passed the latest label already.
            await asyncio.shield(self._reading)
        await asyncio.shield(self._start_reading())

    def _start_reading(self) -> "asyncio.Task[None]":
        self._reading = self._reading or asyncio.create_task(self._read())
        return self._reading

    async def _read(self) -> None:
        try:
            for tally in list(self._tallies.values()):
                stored = await self._flagged.stored_labels(tally)
                for id in stored.keys() - self._labelled_meanwhile:
                    if label := stored[id]:
                        tally.label(id, label.class_index, label.name)
                    else:
                        tally.unlabel(id)
        finally:
            self._reading, self._labelled_meanwhile = None, set()

    def _note_change(self, id: str) -> None:
        if self._reading:
            self._labelled_meanwhile.add(id)

    def report(self, rollout: Rollout) -> CandidateReport:
        serving, on_trial = rollout.serving, rollout.candidate
        if not (serving and on_trial):
            raise NoCandidateError(
                f"The model {rollout.name!r} has no candidate on this server. Bring one in with "
                "`laplace-serve release`, and allow a few seconds."
            )
        compared = Compared(rollout.name, serving.version, on_trial.version or "")
        candidate = on_trial.predictor
        tally = self._follow_models().get(compared) or Tally(serving.manifest, serving.manifest)
        if on_trial.error:
            error = self._models.public(on_trial.error)
            judgement = Judgement("fail", [f"It does not load. {error}"], [])
        elif candidate is None:
            judgement = Judgement("not_enough_traffic", ["It is still being loaded."], [])
        else:
            judgement = self._judge(tally, serving, candidate)
        decides = [bool(each and each.manifest.settings.max_error) for each in (serving, candidate)]
        old, new, labels = tally.labelled()
        return CandidateReport(
            model=rollout.name,
            **judgement._asdict(),
            share=on_trial.share,
            images=tally.images,
            dropped=tally.dropped,
            labelled=len(labels),
            serving=VersionFigures.of(
                serving.version, tally.serving, tally.images, old, labels, decides=decides[0]
            ),
            candidate=VersionFigures.of(
                on_trial.version, tally.candidate, tally.images, new, labels, decides=decides[1]
            ),
            differences=Differences(
                **{k: share(n, tally.images) for k, n in tally.differences.items()}
            ),
        )

    def _judge(self, tally: Tally, serving: Predictor, candidate: Predictor) -> Judgement:
        if self._models.health.is_down(candidate):
            return Judgement("fail", [str(EngineDownError(candidate))], [])
        if fails_often(tally):
            reason = f"It failed on {tally.failed} images. The server's log may have the cause."
            return Judgement("fail", [reason], [])
        stopped = self._guards.doubts(serving)
        changed = [s for s in stopped if self._guards.changed_since(SourceKey.of(serving, s))]
        named = {*self._sources.labels, *stopped} - {OTHER}
        heads = {"": candidate.head} | dict(candidate.source_heads)
        trials = {source: head.trial for source, head in heads.items()}
        return judge(tally, trials, Sources(named, stopped, changed))

    def collect(self) -> Iterator[Metric]:
        if tallies := self._follow_models():
            self._start_reading()  # for the next scrape, since this one must not wait for a disk
        reports = [
            self.report(each) for each in self._models.rollouts() if each.serving and each.candidate
        ]
        verdicts: dict[tuple[str, ...], float] = {
            (
                each.model,
                each.serving.version or "",
                each.candidate.version or "",
                name,
            ): each.verdict == name
            for each in reports
            for name in get_args(Verdict)
        }
        yield gauge(
            "candidate_verdict", "1 for this replica's verdict.", (*_LABELS, "verdict"), verdicts
        )
        for kind, name, help, field in (
            (counter, "images_total", "Live images that both versions scored.", "images"),
            (counter, "dropped_total", "Live images that were not compared.", "dropped"),
        ):
            values = {tuple(key): getattr(tally, field) for key, tally in tallies.items()}
            yield kind(f"candidate_{name}", help, _LABELS, values)
        yield counter(
            "candidate_differences_total",
            "Compared images on which the versions differ.",
            (*_LABELS, "field"),
            {(*key, k): n for key, tally in tallies.items() for k, n in tally.differences.items()},
        )
        sides = {
            (*key, role): getattr(tally, role) for key, tally in tallies.items() for role in _ROLES
        }
        for name, help in (
            ("flags", "Compared images that a version flagged."),
            ("reviews", "Compared images that it sent to review."),
            ("confidence", "The sum of its confidences in them."),
        ):
            values = {key: getattr(side, name) for key, side in sides.items()}
            yield counter(f"candidate_{name}_total", help, (*_LABELS, "role"), values)
        yield from _of_labels(tallies)

    def _follow_models(self) -> dict[Compared, Tally]:
        earlier, self._tallies = self._tallies, {}
        for rollout in self._models.rollouts():
            serving, on_trial = rollout.serving, rollout.candidate
            if serving and on_trial and (candidate := on_trial.predictor):
                key = Compared(rollout.name, serving.version, candidate.version)
                self._tallies[key] = earlier.get(key) or Tally(serving.manifest, candidate.manifest)
        return self._tallies


def _of_labels(tallies: dict[Compared, Tally]) -> Iterator[Metric]:
    images, correct, squares = (dict[tuple[str, ...], float]() for _ in range(3))
    for key, tally in tallies.items():
        old, new, labels = tally.labelled()
        images[key] = len(labels)
        for role, answers in zip(_ROLES, (old, new), strict=True):
            is_right = answers.predicted == labels
            correct[*key, role] = int(is_right.sum())
            squares[*key, role] = float(np.square(answers.confidence - is_right).sum())
    yield gauge("candidate_labelled_images", "Compared images with feedback.", _LABELS, images)
    by_role = (*_LABELS, "role")
    yield gauge("candidate_correct_images", "Labelled ones that it got right.", by_role, correct)
    yield gauge(
        "candidate_squared_error", "The sum of its Brier scores on those.", by_role, squares
    )
