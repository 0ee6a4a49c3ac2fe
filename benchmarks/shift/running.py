"""Fit on the validation set, and measure every method on the corrupted test images."""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from laplace_serve.calibration_jobs.base.metrics import estimate_accuracy
from laplace_serve.calibration_jobs.base.rows import Rows
from laplace_serve.calibration_jobs.fitting.calibration import calibrate
from laplace_serve.calibration_jobs.fitting.features import ImageFeatures
from laplace_serve.calibration_jobs.fitting.statistics import fit_statistics
from laplace_serve.models.base.backbone import Ints, concatenate
from laplace_serve.models.head.flag import is_flagged
from laplace_serve.models.head.head import Head
from laplace_serve.models.images.reasons import reason_names

from ..uncertainty.measures import Answers
from ..uncertainty.workloads import SETTINGS, Workload, measure_inputs, score, take
from .corruptions import JUDGES, RIGHT_REASONS, corrupted
from .peers import TEMPERATURE, Method, atc_estimates, fit_peers
from .promise import Promise, try_promise

OURS, PLAIN = "laplace-serve", "`--no-shift-aware`"
MAX_ERROR = 0.02
_NOISE_IMAGES = 200


class Scale(NamedTuple):
    """How much is measured: small images are cheaper, and their sets are larger."""

    images: int
    severities: tuple[int, ...]
    promise: float  # what its validation set is large enough to prove
    draws: int  # of the validation set


SMALL, PHOTOS = Scale(1000, (1, 3, 5), 0.02, 100), Scale(500, (2, 4), 0.05, 50)


class Calibration(NamedTuple):
    clean_nll: float
    clean_ece: float
    mean_ece: float
    pooled_ece: float
    textures: float  # the mean confidence
    noise: float


class Decisions(NamedTuple):
    """Shares, over all corrupted images."""

    accepted: float
    errors: float | None  # among the accepted
    errors_with_no_flag: float  # among those that reach the threshold, flagged or not
    coverage: float
    set_size: float


class Reasons(NamedTuple):
    flagged: int
    right: float  # the share with the right reason
    first: float  # with it in first place
    length: float


@dataclass(frozen=True)
class Results:
    scale: Scale
    accuracy: dict[str, float]  # by set
    calibration: dict[str, Calibration]  # by method
    decisions: dict[str, Decisions]
    estimates: dict[str, list[float]]  # by method, in the order of `accuracy`
    in_interval: float
    half_width: float
    reasons: dict[str, Reasons]
    promises: dict[str, Promise]

    def estimate_error(self, method: str) -> float:
        return float(np.abs(np.subtract(self.estimates[method], [*self.accuracy.values()])).mean())


def measure(work: Workload) -> Results:
    scale = SMALL if work.extractor.preprocessing.size == (32, 32) else PHOTOS
    first, second = np.split(np.arange(len(work.labels)), [len(work.pool_sets[0])])
    validation, labels = take(work.pool, first), work.labels[first]
    truth = work.labels[second][: scale.images]
    sets = {
        f"{kind} {severity}": _test_images(work, scale, kind, severity)
        for kind in JUDGES
        for severity in scale.severities
    }

    fitted = work.calibrate(first, SETTINGS.model_copy(update={"max_error": MAX_ERROR}))
    heads = {PLAIN: _plain_head(work, validation, labels), OURS: fitted.head}
    methods = fit_peers(work, validation, labels) | {
        name: lambda images, head=head: score(head, images).probabilities
        for name, head in heads.items()
    }

    accuracy, estimates, intervals = {}, defaultdict(list), []
    scaled = methods[TEMPERATURE](validation)
    for name, images in sets.items():
        ours = Answers.of(methods[OURS](images), truth)
        accuracy[name] = float(np.mean(ours.predicted == truth))
        estimate = estimate_accuracy(fitted.estimator, ours.confidence, ours.predicted)
        intervals.append((estimate["low"], accuracy[name], estimate["high"]))
        atc = atc_estimates(scaled, scaled.argmax(axis=1) == labels, methods[TEMPERATURE](images))
        for method, value in (atc | {OURS: estimate["value"]}).items():
            estimates[method].append(value)
    low, true, high = np.transpose(intervals)

    shape = (_NOISE_IMAGES, *work.extractor.preprocessing.shape)
    uniform = np.random.default_rng(0).integers(0, 256, shape) / 255
    noise = measure_inputs(work.extractor, work.extractor.preprocessing.normalise(uniform))
    shifted = list(sets.values())
    return Results(
        scale,
        accuracy,
        {
            name: _calibration(method, work, second, shifted, noise)
            for name, method in methods.items()
        },
        {name: _decisions(head, shifted, truth) for name, head in heads.items()},
        dict(estimates),
        in_interval=float(np.mean((low <= true) & (true <= high))),
        half_width=float(np.mean(high - low) / 2),
        reasons={kind: _reasons(fitted.head, work, scale, kind) for kind in RIGHT_REASONS},
        promises={
            name: try_promise(work, scale.promise, scale.draws, disjoint=disjoint)
            for name, disjoint in (("with replacement", False), ("disjoint halves", True))
        },
    )


def _test_images(work: Workload, scale: Scale, kind: str, severity: int) -> ImageFeatures:
    return corrupted(work.extractor, work.pool_sets[1], scale.images, kind, severity)


def _plain_head(work: Workload, validation: ImageFeatures, labels: Ints) -> Head:
    settings = SETTINGS.model_copy(update={"shift_aware": False, "max_error": MAX_ERROR})
    statistics = fit_statistics(work.layer, Rows.of(work.fit.activations), settings)
    return calibrate(statistics, Rows.of(validation.activations), labels, settings).head


def _calibration(
    method: Method, work: Workload, test: Ints, shifted: list[ImageFeatures], noise: ImageFeatures
) -> Calibration:
    labels = work.labels[test]
    clean = Answers.of(method(take(work.pool, test)), labels)
    truth = labels[: len(shifted[0].features)]
    by_set = [Answers.of(method(images), truth) for images in shifted]
    pooled = Answers(*map(np.concatenate, zip(*by_set, strict=True)))
    textures = next(images for name, images in work.ood.items() if "textures" in name)
    return Calibration(
        float(clean.losses.mean()),
        clean.ece(labels),
        float(np.mean([answers.ece(truth) for answers in by_set])),
        pooled.ece(np.tile(truth, len(by_set))),
        *(float(method(images).max(axis=1).mean()) for images in (textures, noise)),
    )


def _decisions(head: Head, shifted: list[ImageFeatures], labels: Ints) -> Decisions:
    scores, truth = score(head, concatenate(shifted)), np.tile(labels, len(shifted))
    wrong = (scores.class_index != truth)[scores.accepted]
    confident = scores.probabilities.max(axis=1) >= head.acceptance.threshold
    return Decisions(
        float(scores.accepted.mean()),
        float(wrong.mean()) if len(wrong) else None,
        float((scores.class_index != truth)[confident].sum() / max(confident.sum(), 1)),
        float(scores.in_set[np.arange(len(truth)), truth].mean()),
        float(scores.in_set.sum(axis=1).mean()),
    )


def _reasons(head: Head, work: Workload, scale: Scale, kind: str) -> Reasons:
    images = [_test_images(work, scale, kind, severity) for severity in scale.severities]
    scores, right = score(head, concatenate(images)), RIGHT_REASONS[kind]
    flagged = is_flagged(scores.ood_p_value, SETTINGS.false_flag_rate)
    given = [reason_names(strengths) for strengths in scores.reason_strengths[flagged]]
    figures = np.mean([(right in each, each[0] == right, len(each)) for each in given], axis=0)
    return Reasons(len(given), *figures.tolist())
