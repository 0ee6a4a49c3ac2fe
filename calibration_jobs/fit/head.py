"""From activations to a fitted head. No image and no network is touched here."""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from ...models.base.arrays import Activations, Floats, Ints
from ...models.base.backbone import LastLayer
from ...models.base.choices import Damping, Signal, Structure
from ...models.base.errors import DataError, SettingsError
from ...models.bundle.head_arrays import in_float32
from ...models.bundle.manifest import FitSettings, Fitted
from ...models.head.accuracy import AccuracyEstimator
from ...models.head.decision import Acceptance
from ...models.head.head import Head, decide, gather_evidence
from ...models.head.links import Predictive, fixed_draws, softmax
from ...models.head.ood.conformal import images_needed, pool_classes
from ...models.head.ood.reasons import UsualPixels
from ...models.head.ood.signals import Signals
from ...models.head.posteriors import Posterior, choose_structure, curvature_sum
from ...models.head.sets import set_thresholds
from ..base.metrics import Outcomes
from ..base.progress import log
from ..base.rows import Examples, Rows, sample_mask
from .accuracy import fit_estimator
from .decision import Ranking, images_for_promise
from .flag import calibrate_flag, choose_signals, fit_signals
from .likelihood import Likelihood
from .shift import adapt_to_shift
from .spoiled_copies import Spoiled
from .tuning import Tuner

# τ and T are two numbers: more images than this would only slow their search.
_TUNING_VALUES = 10_000_000
_LEAST_TUNING_ROWS = 2_000


@dataclass(frozen=True)
class Statistics:
    """All that the fit set contributes."""

    layer: LastLayer
    structure: Structure
    posterior: Posterior
    names: tuple[Signal, ...]
    signals: Signals


class HeldOut(NamedTuple):
    """How the validation images fared."""

    labels: Ints
    before: Outcomes
    after: Outcomes
    p_values: Floats
    sample: Likelihood  # the images that tuning saw
    ranking: Ranking


class FittedHead(NamedTuple):
    head: Head
    fitted: Fitted
    held_out: HeldOut
    estimator: AccuracyEstimator | None


class _CurvatureTally:
    """The first pass, which also finds out what the flag's pass needs to know."""

    def __init__(self, layer: LastLayer, structure: Structure, damping: Damping) -> None:
        self._layer = layer
        self.curvature = curvature_sum(structure, damping, layer)
        self.class_counts = np.zeros(layer.class_count, np.int64)
        self.stage_width = 0

    def add(self, batch: Activations) -> None:
        layer, features = self._layer, batch.features.astype(np.float64)
        self.curvature.add(features, softmax(layer.logits(features))[:, -len(layer.weight) :])
        predicted = decide(layer.logits(batch.features), None)
        self.class_counts += np.bincount(predicted, minlength=layer.class_count)
        self.stage_width = batch.stages.shape[1]

    def merge(self, other: Self) -> None:
        self.curvature.merge(other.curvature)
        self.class_counts += other.class_counts
        self.stage_width = other.stage_width


def check_settings(settings: FitSettings, layer: LastLayer) -> Structure:
    """Refuse what cannot work before any image is read, and settle the structure."""
    for option in ("decision_threshold", "max_far_confidence"):
        if getattr(settings, option) is not None and layer.class_count != 2:
            raise SettingsError(
                f"--{option.replace('_', '-')} is for binary models, and this one has "
                f"{layer.class_count} classes. Leave it out."
            )
    if settings.max_far_confidence is not None and settings.link != "shared":
        raise SettingsError("The bound of --max-far-confidence holds for --link shared only.")
    if settings.prior == "marglik" and settings.structure == "isotropic":
        raise SettingsError(
            "--prior marglik has no optimum for --structure isotropic, which ignores the data. "
            "Use --prior nll."
        )
    wanted = None if settings.structure == "auto" else settings.structure
    return choose_structure(wanted, settings.damping, layer)


def greatest_need(settings: FitSettings) -> tuple[str, int]:
    """The option that takes the most validation images, and how many."""
    needs = {
        f"--false-flag-rate {settings.false_flag_rate:g}": images_needed(settings.false_flag_rate),
        f"--coverage {settings.coverage:g}": _images_for_coverage(settings),
    }
    if (max_error := settings.max_error) is not None:
        needs[f"--max-error {max_error:g}"] = images_for_promise(
            max_error, settings.false_flag_rate
        )
    return max(needs.items(), key=lambda need: need[1])


def check_validation_size(count: int, settings: FitSettings) -> None:
    option, needed = greatest_need(settings)
    if count < needed:
        raise DataError(
            f"{option} needs at least {needed} labelled validation images, and there are "
            f"{count}. Add images to --val (more are better), or relax that option."
        )


def fit_statistics(layer: LastLayer, rows: Rows, settings: FitSettings) -> Statistics:
    structure = check_settings(settings, layer)
    log.info("Fitting a %s posterior on %d images", structure, len(rows))
    sums = rows.tally(
        "Summing the curvature", partial(_CurvatureTally, layer, structure, settings.damping)
    )
    names = choose_signals(settings.ood_score, sums.stage_width, settings.shift_aware)
    signals = fit_signals(layer, names, rows, sums.stage_width, sums.class_counts)
    return Statistics(layer, structure, sums.curvature.posterior(), names, signals)


def calibrate(
    statistics: Statistics,
    rows: Rows,
    labels: Ints,
    settings: FitSettings,
    pixels: Floats | None = None,
    spoiled: Spoiled | None = None,
) -> FittedHead:
    """Tune, scale and rank on the same validation images, in the float32 that is served.

    Shift-aware settings need the images' pixel statistics and their spoiled copies.
    """
    assert settings.shift_aware == (spoiled is not None)
    check_validation_size(len(rows), settings)
    layer = statistics.layer
    most = max(_TUNING_VALUES // sum(layer.weight.shape), _LEAST_TUNING_ROWS)
    sampled = sample_mask(len(rows), most)
    features = rows.select(sampled).load().features
    sample = Likelihood(layer.logits(features), labels[sampled])
    predictive = _tune(statistics, features, sample, settings)

    values, guesses, before, after = [], [], [], []
    validation = Examples(rows, labels, pixels)
    usual = None if pixels is None else UsualPixels.of(pixels)
    for batch, truth, measured in validation.batches():
        strengths = None if usual is None or measured is None else usual.strengths(measured)
        evidence = gather_evidence(layer, predictive, batch, strengths)
        guess = decide(evidence.logits, settings.decision_threshold)
        guesses.append(guess)
        values.append(statistics.signals.measure(statistics.names, evidence))
        before.append(Outcomes.of(softmax(evidence.logits), guess, truth))
        after.append(Outcomes.of(evidence.probabilities, guess, truth))
    values, predicted = np.concatenate(values), np.concatenate(guesses)
    before, after = Outcomes.joined(before), Outcomes.joined(after)

    def groups(classes: Ints, minimum: int) -> Ints:
        counts = np.bincount(classes, minlength=layer.class_count)
        return pool_classes(counts, minimum) if settings.per_class else np.zeros_like(counts)

    flag_groups = groups(predicted, images_needed(settings.false_flag_rate))
    flag = calibrate_flag(statistics.names, statistics.signals, values, predicted, flag_groups)
    set_groups = groups(labels, _images_for_coverage(settings))
    thresholds = set_thresholds(
        after.true_probability, labels, predicted, set_groups, settings.coverage
    )
    head = Head(
        layer, settings.decision_threshold, predictive, flag, thresholds, settings.coverage, usual
    )
    estimator = None
    if spoiled is not None:
        surprises = flag.tails.surprises(values)
        head = adapt_to_shift(head, validation, spoiled.examples, surprises, predicted)
        after = _outcomes(head, validation)
        estimator = fit_estimator(after, _outcomes(head, spoiled.examples), spoiled.plan)

    rate, p_values = settings.false_flag_rate, head.flag.judge_values(values, predicted).p_value
    ranking = Ranking.of(after.confidence, after.correct, p_values <= rate)
    if settings.max_error is not None:
        head = replace(head, acceptance=Acceptance(ranking.threshold(settings.max_error), rate))
    fitted = Fitted(
        structure=statistics.structure,
        prior_precision=predictive.posterior.prior,
        temperature=predictive.temperature,
        covariance_scale=predictive.covariance_scale,
        signals=statistics.names,
        baseline_temperature=sample.best_temperature()[0],
        accept_threshold=head.acceptance and head.acceptance.threshold,
    )
    held_out = HeldOut(labels, before, after, p_values, sample, ranking)
    return FittedHead(head, fitted, held_out, estimator)


def _outcomes(head: Head, examples: Examples) -> Outcomes:
    pieces = []
    for batch, labels, pixels in examples.batches():
        scores = head.score(batch, pixels)
        pieces.append(Outcomes.of(scores.probabilities, scores.class_index, labels))
    return Outcomes.joined(pieces)


def _tune(
    statistics: Statistics, features: Floats, sample: Likelihood, settings: FitSettings
) -> Predictive:
    layer = statistics.layer
    start = Predictive(
        statistics.posterior,
        settings.link,
        offsets=sample.best_offsets() if settings.class_offsets else None,
        draws=fixed_draws(len(layer.weight)) if settings.link == "mc" else None,
    )
    tuner = Tuner(layer, start, features, sample.labels)
    tuned = tuner.tune(settings.prior)
    if (cap := settings.max_far_confidence) is not None:
        free, tuned = tuned, tuner.cap_confidence(tuned, cap, retune=settings.prior == "nll")
        losses = [
            sample.of_probabilities(p.probabilities(features, sample.logits, p.variance(features)))
            for p in (free, tuned)
        ]
        log.info(
            "Capping confidence at %g scales the covariance by %.3g, and takes the validation "
            "NLL from %.3f to %.3f",
            *(cap, tuned.covariance_scale, *losses),
        )
    return in_float32(replace(tuned, posterior=in_float32(tuned.posterior)))


def _images_for_coverage(settings: FitSettings) -> int:
    return images_needed(1 - settings.coverage + 1e-12)
