import numpy as np
import pytest
from scipy.optimize import approx_fprime
from scipy.special import softmax

from laplace_serve.calibration_jobs.base.metrics import Outcomes
from laplace_serve.calibration_jobs.fitting.shift import (
    Answers,
    CleanCost,
    ConfidenceLoss,
    Guesses,
    fit_estimator,
    fit_moderation,
)
from laplace_serve.calibration_jobs.fitting.spoiled_copies import CopyPlan
from laplace_serve.models.head.laplace import Moderation


def answers(seed, surprise, true_weights, count=4000):
    """Labels are drawn from the moderation with `true_weights`, which is so the right one."""
    rng = np.random.default_rng(seed)
    probabilities = softmax(rng.normal(0, 5, (count, 6)), axis=1)
    surprises = rng.exponential(surprise, (count, 2))
    truth = Moderation(np.array(true_weights), np.array([4.0])).apply(probabilities, surprises)
    labels = (truth.cumsum(axis=1) < rng.random((count, 1))).sum(axis=1)
    return Answers(probabilities, surprises, probabilities.argmax(axis=1), labels)


def nll(given, probabilities):
    return Outcomes.of(probabilities, given.predicted, given.labels).nll()


@pytest.mark.parametrize("kind", [ConfidenceLoss, CleanCost])
def test_the_gradients_are_those_of_the_losses(kind):
    loss = kind(answers(0, 4, [0.3, 0.1], 300), Moderation(np.zeros(2), np.array([3.0])))
    at = np.array([0.2, 0.4])
    np.testing.assert_allclose(loss(at)[1], approx_fprime(at, lambda w: loss(w)[0]), rtol=1e-4)


@pytest.mark.parametrize("true_weights", [[0.5, 0], [0.2, 0.3], [0, 0]])
def test_a_signal_counts_by_as_much_as_accuracy_falls_with_it(true_weights):
    fitted = fit_moderation(answers(0, 1, true_weights), answers(1, 8, true_weights))
    np.testing.assert_allclose(fitted.weights.reshape(2, -1).sum(axis=1), true_weights, atol=0.05)


def test_the_clean_images_pay_little_however_much_the_copies_would_gain():
    clean, spoiled = answers(0, 2, [0, 0], 20_000), answers(1, 8, [1.5, 1.5])
    fitted = fit_moderation(clean, spoiled)
    moderated = fitted.apply(clean.probabilities, clean.surprises)
    assert 1.005 < nll(clean, moderated) / nll(clean, clean.probabilities) < 1.015


def test_with_no_unusual_image_nothing_is_moderated():
    usual = answers(0, 0.01, [0, 0], 50)
    assert not fit_moderation(usual, usual).weights.any()


def estimator_for(slopes, crowded=(0,) * 10, classes=4):
    """Copies of each kind lose accuracy at its own slope in the squared confidence.

    Beyond that, at full strength, the kind's `crowded` share is wrongly given class 0.
    """
    rng, plan = np.random.default_rng(0), CopyPlan.draw(4000, 4000)
    squares = 0.9 - 0.5 * plan.strengths
    accuracy = 0.95 - np.array(slopes)[plan.kinds] * (0.9 - squares)
    clean = Guesses(np.arange(4000) % classes, np.full(4000, 0.9**0.5), np.arange(4000) % 20 > 0)
    predicted = clean.predicted[plan.originals]
    moved = (rng.random(4000) < np.array(crowded)[plan.kinds] * plan.strengths) & (predicted > 0)
    correct = (rng.random(4000) < accuracy) & ~moved
    spoiled = Guesses(np.where(moved, 0, predicted), squares**0.5, correct)
    return fit_estimator(clean, spoiled, plan, classes)


EVEN, LOPSIDED = dict.fromkeys(range(4), 250), {0: 700, 1: 100, 2: 100, 3: 100}


def test_the_estimate_follows_the_copies_and_is_less_sure_where_their_kinds_disagree():
    alike, unlike = estimator_for([0.6] * 10), estimator_for([0, 1.2] * 5)
    at_rest, fallen = alike.estimate(1000, 900, EVEN), alike.estimate(1000, 500, EVEN)
    assert at_rest["value"] == pytest.approx(0.95)
    assert at_rest["high"] - at_rest["low"] < 0.04
    assert fallen["value"] == pytest.approx(0.95 - 0.6 * 0.4, abs=0.02)
    assert (above := fallen["high"] - fallen["value"]) < 0.125
    assert 1.7 * above < fallen["value"] - fallen["low"] < 2 * above
    wide = unlike.estimate(1000, 500, EVEN)
    assert wide["low"] < 0.95 - 1.2 * 0.4 < 0.95 < wide["high"]
    assert alike.estimate(29, 20, EVEN) is None


def test_crowded_predictions_lower_the_estimate_only_if_the_confidence_has_fallen_too():
    estimator = estimator_for([0.2] * 10, crowded=[0, 0.8] * 5)
    even, lopsided = (estimator.estimate(1000, 500, each)["value"] for each in (EVEN, LOPSIDED))
    assert even == pytest.approx(0.95 - 0.2 * 0.4, abs=0.03)
    assert lopsided == pytest.approx((0.95 - 0.2 * 0.4) * 0.55, abs=0.04)
    assert estimator.estimate(1000, 900, {2: 1000})["value"] == pytest.approx(0.95)


def test_with_many_classes_the_estimate_reads_the_confidence_alone():
    estimator = estimator_for([0.2] * 10, crowded=[0, 0.8] * 5, classes=50)
    assert (estimator.class_shares, estimator.crowding_slope) == ((), 0)
