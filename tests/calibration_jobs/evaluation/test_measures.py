from itertools import permutations

import numpy as np
import pytest
from scipy.stats import binomtest
from sklearn import metrics as reference
from sklearn.calibration import calibration_curve

from laplace_serve.calibration_jobs.base.metrics import Outcomes, auroc
from laplace_serve.calibration_jobs.evaluation import measures


@pytest.mark.parametrize("decimals", [-2, 0, 1, 9])
@pytest.mark.parametrize("count", [1, 20, 137])
def test_detection_agrees_with_scikit_learn_with_and_without_ties(decimals, count):
    rng = np.random.default_rng(count)
    usual, unusual = rng.normal(0, 1, 300).round(decimals), rng.normal(1, 1, count).round(decimals)
    truth, scores = np.arange(300 + count) >= 300, np.concatenate([usual, unusual])
    fpr, tpr, _ = reference.roc_curve(truth, scores, drop_intermediate=False)
    assert auroc(usual, unusual) == pytest.approx(reference.roc_auc_score(truth, scores))
    assert measures.fpr_at_95_tpr(usual, unusual) == pytest.approx(fpr[np.argmax(tpr >= 0.95)])
    assert sum(measures.histograms(usual, unusual)["ood"]) == count


@pytest.mark.parametrize("distinct", [6, 500])
def test_calibration_agrees_with_scikit_learn(distinct):
    rng = np.random.default_rng(0)
    probabilities = rng.dirichlet([0.6] * 4, distinct)[rng.integers(distinct, size=500)]
    labels, predicted = rng.integers(4, size=500), probabilities.argmax(axis=1)
    outcomes = Outcomes.of(probabilities, predicted, labels)
    accuracy, confidence = calibration_curve(outcomes.correct, outcomes.confidence, n_bins=15)
    bins = measures.reliability(outcomes)
    assert [each["accuracy"] for each in bins] == pytest.approx(accuracy)
    assert [each["confidence"] for each in bins] == pytest.approx(confidence)
    expected = {
        "accuracy": reference.accuracy_score(labels, predicted),
        "nll": reference.log_loss(labels, probabilities),
        "brier": reference.brier_score_loss(labels, probabilities),
        "ece": np.average(abs(accuracy - confidence), weights=[each["images"] for each in bins]),
    }
    figures = measures.bootstrapped(outcomes)
    assert {name: figures[name]["value"] for name in expected} == pytest.approx(expected)
    width = 2 * 1.96 * outcomes.brier.std() / 500**0.5
    assert np.ptp(figures["brier"]["interval"]) == pytest.approx(width, rel=0.2)


@pytest.mark.parametrize("count", [0, 7, 50])
def test_a_share_has_the_exact_binomial_interval(count):
    interval = measures.share(np.arange(50) < count)["interval"]
    assert interval == pytest.approx(list(binomtest(count, 50).proportion_ci()))


@pytest.mark.parametrize("correct", [[True, True, False, False], [True, False, True, False]])
def test_risk_does_not_depend_on_the_order_of_tied_images(correct):
    confidence = np.array([0.9, 0.7, 0.7, 0.4])
    curve = measures.risk_coverage(Outcomes(np.array(correct), *[confidence] * 3))
    assert curve["coverage"] == [0.25, 0.5, 0.75, 1]
    assert curve["risk"] == pytest.approx([0, 1 / 4, 1 / 3, 1 / 2])


@pytest.mark.parametrize("confidence", [[0.9, 0.5, 0.7, 0.6, 0.8, 0.4], [0.9, 0.7, 0.7, 1, 1, 0.7]])
def test_aurc_is_the_mean_risk_over_every_order_that_the_confidence_allows(confidence):
    confidence, correct = np.array(confidence), np.array([True, False, True, False, True, False])
    risks = [
        np.mean(~correct[list(order[:kept])])
        for order in permutations(range(6))
        if (np.diff(confidence[list(order)]) <= 0).all()
        for kept in range(1, 7)
    ]
    aurc = measures.bootstrapped(Outcomes(correct, *[confidence] * 3))["aurc"]
    assert aurc["value"] == pytest.approx(np.mean(risks))
    assert aurc["interval"][0] < aurc["value"] < aurc["interval"][1]
