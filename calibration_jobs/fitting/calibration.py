"""All that a fit takes from the validation set. It works on activations alone.

1. Tune the prior and the temperature (tuning.py).
2. Put the flag's signals on their scale, and set the prediction sets' thresholds.
3. With spoiled copies, make the head shift-aware (shift.py).
4. Fit the guard's offsets, and prove a confidence threshold (decision.py).
"""

from dataclasses import replace
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any, NamedTuple

import numpy as np

from ...models.base.backbone import Activations, Bools, Floats, Ints, in_float32
from ...models.base.choices import Signal
from ...models.bundle.manifest import FitSettings, Fitted, Validation
from ...models.head.accuracy import AccuracyEstimator
from ...models.head.flag import (
    Flag,
    Fusion,
    Reference,
    Tails,
    images_needed,
    is_flagged,
    pool_classes,
)
from ...models.head.head import Acceptance, Head, Scores, decide, gather_evidence, set_thresholds
from ...models.head.laplace import Predictive, fixed_draws, softmax
from ...models.head.update import Model
from ...models.images.reasons import PixelRanges
from ..base.metrics import Outcomes, false_flag_interval
from ..base.progress import log
from ..base.rows import Folds, LabelledRows, Rows, sample_mask
from .decision import Ranking, rank_offsets
from .settings import check_validation_size, images_for_coverage
from .shift import Guesses, adapt_to_shift, fit_estimator
from .spoiled_copies import Spoiled
from .statistics import FitSetStatistics
from .tuning import Likelihood, Tuner

# τ and T are two numbers: more images than this would only slow their search.
_TUNING_VALUES = 10_000_000
_MIN_TUNING_ROWS = 2_000
# These say little about an image of an unknown class. Counted only where they are clearly
# unusual, they add no noise to the signals that do.
_ALLOWANCES: dict[Signal, float] = {"mahalanobis": 1, "stages": 1, "peak": 1, "pixels": 2}


class FittedHead(NamedTuple):
    head: Head
    settings: FitSettings
    fitted: Fitted
    estimator: AccuracyEstimator | None
    # How the validation images fared.
    labels: Ints
    before: Outcomes
    after: Outcomes
    flagged: Bools
    sample: Likelihood  # the images that tuning saw
    ranking: Ranking

    def certified_by(self, ranking: Ranking, settings: FitSettings) -> "FittedHead":
        """With the confidence threshold that these images prove."""
        threshold = settings.max_error and ranking.threshold(settings.max_error)
        acceptance = None if threshold is None else Acceptance(threshold, settings.false_flag_rate)
        budgets = ranking.budgets(settings.max_error)
        head = replace(self.head, budgets=budgets, acceptance=acceptance)
        fitted = self.fitted.model_copy(update={"accept_threshold": threshold})
        return self._replace(head=head, settings=settings, fitted=fitted, ranking=ranking)

    def manifest_fields(
        self, provenance: dict[str, str], fit_images: int, warnings: tuple[str, ...]
    ) -> dict[str, Any]:
        """Those that each calibration writes anew."""
        validation = Validation(
            fit_images=fit_images,
            images=len(self.labels),
            before=self.before.quality(),
            after=self.after.quality(),
            false_flag_interval=false_flag_interval(
                len(self.labels), self.settings.false_flag_rate
            ),
            warnings=warnings,
        )
        return {
            "created": datetime.now(UTC),
            "provenance": provenance | {"laplace-serve": version("laplace-serve")},
            "settings": self.settings,
            "fitted": self.fitted,
            "validation": validation,
            "accuracy_estimator": self.estimator,
        }


class _Measured(NamedTuple):
    signals: Floats
    predicted: Ints
    before: np.ndarray  # this and the next: a column for each field of `Outcomes`
    after: np.ndarray


def calibrate(
    statistics: FitSetStatistics,
    rows: Rows,
    labels: Ints,
    settings: FitSettings,
    pixels: Floats | None = None,
    spoiled: Spoiled | None = None,
    folds: Folds | None = None,
) -> FittedHead:
    """Tune, scale and rank on the same validation images, in the float32 that is served.

    Shift-aware settings need the images' pixel statistics and their spoiled copies. If the images
    have taught the model, each is judged by the model of its fold.
    """
    assert settings.shift_aware == (spoiled is not None)
    check_validation_size(len(rows), settings)
    layer, validation = statistics.layer, LabelledRows(rows, labels, pixels, folds)
    predictive, sample = _tune(statistics, validation, settings)

    ranges = None if pixels is None else PixelRanges.of(pixels)
    signals, predicted, *tables = _measure(statistics, validation, predictive, ranges, settings)
    before, after = (Outcomes(table[:, 0] > 0, *table[:, 1:].T) for table in tables)
    flag = _fit_flag(statistics, signals, predicted, settings)
    groups = _class_groups(labels, layer.class_count, images_for_coverage(settings), settings)
    coverage, threshold = settings.coverage, settings.decision_threshold
    set_minima = set_thresholds(after.true_probability, labels, predicted, groups, coverage)
    head = Head(layer, threshold, predictive, flag, set_minima, coverage, ranges)

    estimator = None
    if spoiled is not None:
        copied = spoiled.examples._replace(folds=folds and folds.select(spoiled.plan.originals))
        head = adapt_to_shift(head, validation, copied, flag.tails.surprises(signals), predicted)
        after = validation.score(head, _outcomes)
        clean = Guesses(predicted, after.confidence, after.correct)
        copies = copied.score(head, Guesses.of)
        estimator = fit_estimator(clean, copies, spoiled.plan, layer.class_count)

    scores, p_values, _ = head.flag.judge_values(signals, predicted)
    head = replace(head, rank_offsets=rank_offsets(head.flag.reference, scores, predicted, labels))
    fitted = Fitted(
        structure=statistics.structure,
        prior_precision=predictive.posterior.prior,
        temperature=predictive.temperature,
        covariance_scale=predictive.covariance_scale,
        signals=statistics.names,
        baseline_temperature=sample.best_temperature()[0],
    )
    flagged = is_flagged(p_values, settings.false_flag_rate)
    ranking = Ranking.of(after.confidence, after.correct, flagged)
    fared = labels, before, after, flagged, sample, ranking
    return FittedHead(head, settings, fitted, estimator, *fared).certified_by(ranking, settings)


def _tune(
    statistics: FitSetStatistics, validation: LabelledRows, settings: FitSettings
) -> tuple[Predictive, Likelihood]:
    """The tuned link, and the sample of images that it was tuned on."""
    layer, (rows, labels, _, folds) = statistics.layer, validation
    kept = sample_mask(len(rows), max(_TUNING_VALUES // sum(layer.weight.shape), _MIN_TUNING_ROWS))
    features = layer.inputs(rows.select(kept).load())
    draws = fixed_draws(len(layer.weight)) if settings.link == "mc" else None
    start = Predictive(statistics.posterior, settings.link, draws=draws)
    tuner = Tuner(layer, start, features, labels[kept], folds and folds.select(kept))
    sample = Likelihood(tuner.logits, tuner.labels)
    if settings.class_offsets:
        tuner = replace(tuner, start=replace(start, offsets=sample.best_offsets()))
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
    return in_float32(replace(tuned, posterior=in_float32(tuned.posterior))), sample


def _measure(
    statistics: FitSetStatistics,
    validation: LabelledRows,
    predictive: Predictive,
    ranges: PixelRanges | None,
    settings: FitSettings,
) -> _Measured:
    """What the tuned link and the flag's signals say of each validation image."""

    def measure(model: Model, batch: Activations, labels: Ints, pixels: Floats | None) -> _Measured:
        strengths = None if ranges is None or pixels is None else ranges.strengths(pixels)
        evidence = gather_evidence(model.layer, predictive.on(model.posterior), batch, strengths)
        predicted = decide(evidence.logits, settings.decision_threshold)
        methods = softmax(evidence.logits), evidence.probabilities
        tables = (np.column_stack(Outcomes.of(each, predicted, labels)) for each in methods)
        return _Measured(model.signals.measure(statistics.names, evidence), predicted, *tables)

    model = Model(statistics.layer, predictive.posterior, statistics.signals)
    return validation.measure(model, measure)


def _fit_flag(
    statistics: FitSetStatistics, signals: Floats, predicted: Ints, settings: FitSettings
) -> Flag:
    class_count = statistics.layer.class_count
    groups = _class_groups(
        predicted, class_count, images_needed(settings.false_flag_rate), settings
    )
    tails, fusion = Tails.of(signals), _fusion(statistics.names, class_count)
    reference = Reference.of(fusion.scores(tails.surprises(signals)), predicted, groups)
    return Flag(statistics.names, statistics.signals, tails, fusion, reference)


def _fusion(names: tuple[Signal, ...], class_count: int) -> Fusion:
    if len(names) == 1:
        return Fusion(np.ones(1), np.zeros(1))
    allowances = np.array([_ALLOWANCES.get(name, 0) for name in names], np.float64)
    # With two classes, the other signals all restate one number.
    logit_weight = 0.5 if class_count == 2 else 1.0
    return Fusion(np.where(allowances > 0, 1, logit_weight), allowances)


def _outcomes(scores: Scores, labels: Ints) -> Outcomes:
    return Outcomes.of(scores.probabilities, scores.class_index, labels)


def _class_groups(classes: Ints, class_count: int, minimum: int, settings: FitSettings) -> Ints:
    counts = np.bincount(classes, minlength=class_count)
    return pool_classes(counts, minimum) if settings.per_class else np.zeros_like(counts)
