"""Every method's confidence, decisions and estimated accuracy on a task's streams."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from laplace_serve.calibration_jobs.base.metrics import estimate_accuracy
from laplace_serve.calibration_jobs.data.class_lists import ClassList
from laplace_serve.calibration_jobs.data.labels import class_indices
from laplace_serve.calibration_jobs.data.load import open_dataset
from laplace_serve.calibration_jobs.fitting.decision import Ranking
from laplace_serve.models import Predictor
from laplace_serve.models.base.backbone import Bools, Floats, Ints
from laplace_serve.models.head.accuracy import Estimate

from ..markdown import table
from ..shift.peers import LAPLACE, SOFTMAX, TEMPERATURE, atc_estimates, fit_peers
from ..uncertainty.measures import Answers
from ..uncertainty.workloads import Recipe, load_workload, measure_set
from .networks import MAX_ERROR, MEAN, NEW_CLASS, SIZE, STD, Task

OURS, UNGUARDED = "laplace-serve", "each image alone"
_CLEAN = "test"
_SPARE_ERRORS = 10  # the guard needs some images to notice a change


class Accepted(NamedTuple):
    images: int
    wrong: int

    @classmethod
    def of(cls, accepted: Bools, correct: Bools) -> "Accepted":
        return cls(int(accepted.sum()), int((accepted & ~correct).sum()))


class Stream(NamedTuple):
    network: str
    part: str
    images: int
    accuracy: float
    known_classes: bool
    ece: dict[str, float]  # by method
    accepted: dict[str, Accepted]
    estimate: Estimate
    atc: dict[str, float]
    first_reasons: Counter[str]  # of the flagged images

    @property
    def name(self) -> str:
        return f"{self.network}, {self.part}"

    @property
    def is_inside(self) -> bool:
        return self.estimate["low"] <= self.accuracy <= self.estimate["high"]


def measure(task: Task) -> Iterator[Stream]:
    bundle = task.bundle()
    train, val = (str(task.archive(part).absolute()) for part in ("train", "val"))
    preprocessing = {"size": SIZE, "mean": MEAN, "std": STD}
    source = str(task.network().absolute())
    recipe = Recipe(source, train, (val,), {}, noise_images=1, preprocessing=preprocessing)
    work = load_workload(recipe, task.data)
    peers = fit_peers(work, work.pool, work.labels)
    scaled = peers[TEMPERATURE](work.pool)
    right = scaled.argmax(axis=1) == work.labels
    # Temperature scaling gets the threshold that our own test proves for it, and has no flag.
    threshold = Ranking.of(scaled.max(axis=1), right, np.zeros_like(right)).threshold(MAX_ERROR)

    for part in (_CLEAN, *task.changes):
        images, labels = task.read(part)
        predictor = Predictor.load(bundle)  # A predictor is one stream.
        results = predictor.predict_batch(images)
        predicted, confidence, decision = (
            np.array([result[field] for result in results])
            for field in ("class_index", "confidence", "decision")
        )
        correct, accepted = predicted == labels, decision == "accept"
        alone = (confidence >= predictor.manifest.fitted.accept_threshold) & np.array(
            [not result["ood"] for result in results]
        )

        known = NEW_CLASS not in labels
        dataset = open_dataset(task.archive(part))  # It has an order of its own.
        truth = class_indices(dataset, ClassList(tuple(task.classes))) if known else labels
        features = measure_set(work.extractor, dataset)
        answers = {name: method(features) for name, method in peers.items()}
        by_peer = answers[TEMPERATURE]
        yield Stream(
            task.name,
            part,
            len(labels),
            float(correct.mean()),
            known,
            {name: _ece(p.argmax(axis=1), p.max(axis=1), truth) for name, p in answers.items()}
            | {OURS: _ece(predicted, confidence, labels)},
            {
                TEMPERATURE: Accepted.of(
                    by_peer.max(axis=1) >= threshold, by_peer.argmax(axis=1) == truth
                ),
                UNGUARDED: Accepted.of(alone, correct),
                OURS: Accepted.of(accepted, correct),
            },
            estimate_accuracy(predictor.manifest.accuracy_estimator, confidence, predicted),
            atc_estimates(scaled, right, by_peer),
            Counter(result["ood_reasons"][0] for result in results if result["ood"]),
        )


def _ece(predicted: Ints, confidence: Floats, labels: Ints) -> float:
    if NEW_CLASS in labels:  # Every label is wrong, which netcal refuses.
        return float(confidence.mean())
    return Answers(predicted, confidence, np.empty(0)).ece(labels)


def markdown(streams: list[Stream]) -> str:
    methods = (SOFTMAX, TEMPERATURE, LAPLACE, OURS)
    calibration = (
        [s.name, str(s.images), f"{s.accuracy:.2f}", *(f"{s.ece[m]:.3f}" for m in methods)]
        for s in streams
    )
    decisions = (
        [s.name, *(_accepted(each, s.images) for each in s.accepted.values())] for s in streams
    )
    estimates = (
        [
            s.name,
            *(f"{value:.2f}" for value in (s.accuracy, *s.atc.values())),
            "{value:.2f} ({low:.2f} to {high:.2f})".format(**s.estimate),
            "yes" if s.is_inside else "**no**",
        ]
        for s in streams
    )
    reasons = (
        [
            s.name,
            f"{s.first_reasons.total() / s.images:.0%}",
            ", ".join(
                f"`{reason}` {count / s.first_reasons.total():.0%}"
                for reason, count in s.first_reasons.most_common(3)
            ),
        ]
        for s in streams
    )
    verdicts = ([claim, "met" if met else "**missed**", at] for claim, met, at in _targets(streams))
    return "\n\n".join(
        [
            "### ECE",
            table(["Stream", "Images", "Accuracy", *methods], calibration),
            f"### Share accepted (wrong among those), with `--max-error {MAX_ERROR}`",
            table(["Stream", *streams[0].accepted], decisions),
            "### Accuracy without labels",
            table(["Stream", "True", *streams[0].atc, OURS, "Inside"], estimates),
            "### Reasons",
            table(["Stream", "Flagged", "In first place"], reasons),
            "### Targets",
            table(["Target", "Verdict", "Measured"], verdicts),
        ]
    )


def _accepted(accepted: Accepted, images: int) -> str:
    if not accepted.images:
        return "none"
    return f"{accepted.images / images:.0%} ({accepted.wrong} of {accepted.images})"


def _targets(streams: list[Stream]) -> Iterator[tuple[str, bool, str]]:
    changed = [s for s in streams if s.part != _CLEAN]
    over = max(s.accepted[OURS].wrong - MAX_ERROR * s.accepted[OURS].images for s in changed)
    claim = f"At most {_SPARE_ERRORS} wrong answers accepted beyond the budget"
    yield claim, over <= _SPARE_ERRORS, f"{over:.0f}, at worst"

    shifts = [s for s in changed if s.known_classes]
    inside = sum(s.is_inside for s in shifts)
    width = np.mean([s.estimate["high"] - s.estimate["low"] for s in shifts]) / 2
    measured = f"{inside} of {len(shifts)}; it reaches {width:.2f} to either side"
    yield "The interval holds the accuracy of every shift", inside == len(shifts), measured

    ours = np.mean([abs(s.estimate["value"] - s.accuracy) for s in shifts])
    atc = min(np.mean([abs(s.atc[name] - s.accuracy) for s in shifts]) for name in shifts[0].atc)
    yield "The estimate's error at most 0.85 × the better ATC's", *_ratio(ours, atc, 0.85)
    ours, scaled = (np.mean([s.ece[method] for s in shifts]) for method in (OURS, TEMPERATURE))
    yield "ECE under shift at most 0.75 × temperature scaling's", *_ratio(ours, scaled, 0.75)


def _ratio(ours: float, peer: float, most: float) -> tuple[bool, str]:
    return ours <= most * peer, f"{ours:.3f} against {peer:.3f}: {ours / peer:.2f} ×"
