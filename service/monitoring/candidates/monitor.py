"""Keeps a tally for each model's candidate, and reports it in JSON and as metrics."""

from collections.abc import Iterator
from typing import get_args

from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from ...base.errors import EngineDownError, NoCandidateError
from ...inference.observations import Compared, Comparison, Pair
from ...registry.catalog import Models
from ...registry.rollout import Rollout
from ..metrics.families import counter, gauge
from .report import CandidateReport, Differences, Verdict, VersionFigures, share
from .tally import Side, Tally
from .verdict import ENOUGH_IMAGES, ENOUGH_LABELS, drops_flags, fails_often, faults

_LABELS = ("model", "version", "candidate")
_MORE_REVIEWS = 0.1


class CandidateMonitor(Collector):
    """Used from the event loop only. A tally starts again when either version changes."""

    def __init__(self, models: Models) -> None:
        self._models = models
        self._tallies: dict[Compared, Tally] = {}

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
        for tally in self._tallies.values():
            tally.label(id, class_index, name)

    def unlabel(self, id: str) -> None:
        for tally in self._tallies.values():
            tally.unlabel(id)

    def report(self, rollout: Rollout) -> CandidateReport:
        serving, on_trial = rollout.serving, rollout.candidate
        if not (serving and on_trial):
            raise NoCandidateError(
                f"The model {rollout.name!r} has no candidate on this server. Bring one in with "
                "`laplace-serve release`, and allow a few seconds."
            )
        compared = Compared(rollout.name, serving.version, on_trial.version or "")
        tally, candidate = self._follow_models().get(compared) or Tally(True), on_trial.predictor
        verdict, notes = "fail", []
        if on_trial.error:
            reasons = [f"It does not load. {self._models.public(on_trial.error)}"]
        elif candidate and self._models.health.is_down(candidate):
            reasons = [str(EngineDownError(candidate))]
        elif fails_often(tally):
            reasons = [f"It failed on {tally.failed} images. The server's log may have the cause."]
        elif candidate is None or tally.images < ENOUGH_IMAGES:
            verdict = "not_enough_traffic"
            reasons = [f"{tally.images} images have been compared, and it takes {ENOUGH_IMAGES}."]
        elif not (reasons := faults(tally, serving.manifest, candidate.manifest)):
            verdict = "pass"
            if drops_flags(tally, serving.manifest, candidate.manifest):
                notes.append(
                    "It takes for usual much of what the serving version flags, as the labelled "
                    "random sample that it was recalibrated on allows. Drift alerts will end."
                )
            old, new = (side.reviews / tally.images for side in (tally.serving, tally.candidate))
            if new - old > _MORE_REVIEWS:
                notes.append(f"It sends {new:.0%} of the images to review, against {old:.0%} now.")
            if tally.labelled < ENOUGH_LABELS:
                notes.append(f"With {tally.labelled} labels, little is known of its accuracy.")
        decides = [bool(each and each.manifest.settings.max_error) for each in (serving, candidate)]
        return CandidateReport(
            model=rollout.name,
            verdict=verdict,
            reasons=reasons,
            notes=notes,
            share=on_trial.share,
            images=tally.images,
            dropped=tally.dropped,
            labelled=tally.labelled,
            serving=VersionFigures.of(serving.version, tally.serving, tally, decides=decides[0]),
            candidate=VersionFigures.of(
                on_trial.version, tally.candidate, tally, decides=decides[1]
            ),
            differences=Differences(
                **{k: share(n, tally.images) for k, n in _differences(tally).items()}
            ),
        )

    def collect(self) -> Iterator[Metric]:
        tallies = self._follow_models()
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
            (gauge, "labelled_images", "Compared images with feedback.", "labelled"),
        ):
            values = {tuple(key): getattr(tally, field) for key, tally in tallies.items()}
            yield kind(f"candidate_{name}", help, _LABELS, values)
        yield counter(
            "candidate_differences_total",
            "Compared images on which the versions differ.",
            (*_LABELS, "field"),
            {
                (*key, k): n
                for key, tally in tallies.items()
                for k, n in _differences(tally).items()
            },
        )
        sides: dict[tuple[str, ...], Side] = {
            (*key, role): getattr(tally, role)
            for key, tally in tallies.items()
            for role in ("serving", "candidate")
        }
        for kind, name, help, field in (
            (counter, "flags_total", "Compared images that a version flagged.", "flags"),
            (counter, "reviews_total", "Compared images that it sent to review.", "reviews"),
            (counter, "confidence_total", "The sum of its confidences in them.", "confidence"),
            (gauge, "correct_images", "Labelled ones that it got right.", "correct"),
            (gauge, "squared_error", "The sum of its Brier scores on those.", "squared_error"),
        ):
            values = {key: getattr(side, field) for key, side in sides.items()}
            yield kind(f"candidate_{name}", help, (*_LABELS, "role"), values)

    def _follow_models(self) -> dict[Compared, Tally]:
        earlier, self._tallies = self._tallies, {}
        for rollout in self._models.rollouts():
            serving, on_trial = rollout.serving, rollout.candidate
            if serving and on_trial and (candidate := on_trial.predictor):
                key = Compared(rollout.name, serving.version, candidate.version)
                self._tallies[key] = earlier.get(key) or Tally(serving.classes == candidate.classes)
        return self._tallies


def _differences(tally: Tally) -> dict[str, int]:
    flags = tally.serving.flags_alone + tally.candidate.flags_alone
    return {"labels": tally.other_labels, "flags": flags, "decisions": tally.other_decisions}
