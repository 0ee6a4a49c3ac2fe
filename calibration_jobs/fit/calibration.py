"""All that a fit takes from the validation set: tuning, the flag's scale, and the thresholds.

It works on activations alone, and sees the fit set only through its statistics.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...models.base.arrays import Floats, Ints
from ...models.base.choices import Signal
from ...models.bundle.head_arrays import in_float32
from ...models.bundle.manifest import FitSettings, Fitted, Validation
from ...models.head.accuracy import AccuracyEstimator
from ...models.head.decision import Acceptance
from ...models.head.head import Head, decide, gather_evidence
from ...models.head.links import Predictive, fixed_draws, softmax
from ...models.head.ood.conformal import Reference, images_needed, is_flagged, pool_classes
from ...models.head.ood.flag import Flag, Fusion
from ...models.head.ood.reasons import UsualPixels
from ...models.head.ood.tails import Tails
from ...models.head.sets import set_thresholds
from ..base.metrics import Outcomes, false_flag_interval
from ..base.progress import log
from ..base.rows import LabelledRows, Rows, concatenate, sample_mask
from .decision import Ranking, rank_offsets
from .likelihood import Likelihood
from .settings import check_validation_size, images_for_coverage
from .shift import Guesses, adapt_to_shift, fit_estimator
from .spoiled_copies import Spoiled
from .statistics import FitSetStatistics
from .tuning import Tuner

# τ and T are two numbers: more images than this would only slow their search.
_TUNING_VALUES = 10_000_000
_LEAST_TUNING_ROWS = 2_000
# These say little about an image of an unknown class. Counted only where they are clearly
# unusual, they add no noise to the signals that do.
_ALLOWANCES: dict[Signal, float] = {"mahalanobis": 1, "stages": 1, "peak": 1, "pixels": 2}


class ValidationResults(NamedTuple):
    """How the validation images fared."""

    labels: Ints
    before: Outcomes
    after: Outcomes
    p_values: Floats
    sample: Likelihood  # the images that tuning saw
    ranking: Ranking

    def record(self, fit_images: int, rate: float, warnings: tuple[str, ...]) -> Validation:
        """For the manifest. `rate` is that of false flags."""
        return Validation(
            fit_images=fit_images,
            images=len(self.labels),
            before=self.before.quality(),
            after=self.after.quality(),
            false_flag_interval=false_flag_interval(len(self.labels), rate),
            warnings=warnings,
        )


class FittedHead(NamedTuple):
    head: Head
    fitted: Fitted
    held_out: ValidationResults
    estimator: AccuracyEstimator | None


def calibrate(
    statistics: FitSetStatistics,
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
    validation = LabelledRows(rows, labels, pixels)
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
    before, after = concatenate(before), concatenate(after)

    def groups(classes: Ints, minimum: int) -> Ints:
        counts = np.bincount(classes, minlength=layer.class_count)
        return pool_classes(counts, minimum) if settings.per_class else np.zeros_like(counts)

    flag_groups = groups(predicted, images_needed(settings.false_flag_rate))
    tails, fusion = Tails.of(values), _fusion(statistics.names, layer.class_count)
    surprises = tails.surprises(values)
    reference = Reference.of(fusion.scores(surprises), predicted, flag_groups)
    flag = Flag(statistics.names, statistics.signals, tails, fusion, reference)
    set_groups = groups(labels, images_for_coverage(settings))
    thresholds = set_thresholds(
        after.true_probability, labels, predicted, set_groups, settings.coverage
    )
    head = Head(
        layer, settings.decision_threshold, predictive, flag, thresholds, settings.coverage, usual
    )
    estimator = None
    if spoiled is not None:
        head = adapt_to_shift(head, validation, spoiled.examples, surprises, predicted)
        after = _outcomes(head, validation)
        clean = Guesses(predicted, after.confidence, after.correct)
        copies = Guesses.of(head, spoiled.examples)
        estimator = fit_estimator(clean, copies, spoiled.plan, layer.class_count)

    rate, (scores, p_values, _) = (
        settings.false_flag_rate,
        head.flag.judge_values(values, predicted),
    )
    head = replace(head, rank_offsets=rank_offsets(head.flag.reference, scores, predicted, labels))
    ranking = Ranking.of(after.confidence, after.correct, is_flagged(p_values, rate))
    head = replace(head, budgets=ranking.budgets(settings.max_error))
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
    held_out = ValidationResults(labels, before, after, p_values, sample, ranking)
    return FittedHead(head, fitted, held_out, estimator)


def _outcomes(head: Head, examples: LabelledRows) -> Outcomes:
    pieces = []
    for batch, labels, pixels in examples.batches():
        scores = head.score(batch, pixels)
        pieces.append(Outcomes.of(scores.probabilities, scores.class_index, labels))
    return concatenate(pieces)


def _tune(
    statistics: FitSetStatistics, features: Floats, sample: Likelihood, settings: FitSettings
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


def _fusion(names: tuple[Signal, ...], class_count: int) -> Fusion:
    if len(names) == 1:
        return Fusion(np.ones(1), np.zeros(1))
    allowances = np.array([_ALLOWANCES.get(name, 0) for name in names], np.float64)
    # With two classes, the other signals all restate one number.
    logit_weight = 0.5 if class_count == 2 else 1.0
    return Fusion(np.where(allowances > 0, 1, logit_weight), allowances)
