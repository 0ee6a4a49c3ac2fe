import numpy as np
import pytest
from scipy.stats import binomtest

from laplace_serve.calibration_jobs.base.metrics import Outcomes, auroc
from laplace_serve.models import comparison
from laplace_serve.models.comparison import Change, judge

COUNT = 400


def noise(figure, change, refit, comparisons):
    others = [Change("ece", change, refit)] * (comparisons - 1)
    return judge([Change(figure, change, refit), *others])[0].noise + 1e-12


@pytest.mark.parametrize(("lost", "gained"), [(5, 0), (6, 0), (9, 2), (10, 2), (60, 41), (62, 40)])
def test_accuracy_is_judged_as_by_the_exact_mcnemar_test(lost, gained):
    counts = [lost, gained, 700, 200]
    change = comparison.of_means(np.repeat([1, 0, 1, 0], counts), np.repeat([0, 1, 1, 0], counts))
    is_worse = change.old - change.new > noise("accuracy", change, refit=0.01, comparisons=40)
    assert is_worse == (binomtest(lost, lost + gained).pvalue < 0.05)


def test_more_comparisons_and_smaller_validation_sets_widen_the_noise():
    change = comparison.of_means(np.arange(50) < 41, np.arange(50) < 12)
    few, many = (noise("flagged", change, 0, comparisons) for comparisons in (5, 100))
    # Even so, detection that falls from 82% to 24% of 50 images stays a finding.
    assert few < many < noise("flagged", change, 2 / 200, 100) < 0.82 - 0.24


def _auroc(rng):
    usual, unusual = (
        tuple(rng.normal(mean, 1, count) + rng.normal(0, 0.5, (2, count)))
        for mean, count in ((0, COUNT), (1, COUNT // 2))
    )
    return comparison.of_auroc(usual, unusual), list(map(auroc, usual, unusual))


def _error_rates(rng):
    wrong, accepted = rng.random(COUNT) < 0.2, rng.random((2, COUNT)) < [[0.5], [0.8]]
    change = comparison.of_error_rates((wrong, wrong), tuple(accepted))
    return change, [wrong[each].mean() for each in accepted]


def _outcomes(rng):
    right = rng.random(COUNT) < 0.4
    return [
        Outcomes(right, each, np.where(right, each, 1 - each), each)
        for each in rng.uniform(0.6, 0.99, (2, COUNT))
    ]


def _ece(rng):
    both = _outcomes(rng)
    terms = (comparison.ece_terms(each.confidence, each.correct) for each in both)
    return comparison.of_means(*terms), [each.ece() for each in both]


def _nll(rng):
    both = _outcomes(rng)
    terms = (-np.log(each.true_probability) for each in both)
    return comparison.of_means(*terms), [each.nll() for each in both]


@pytest.mark.parametrize("draw", [_auroc, _error_rates, _ece, _nll])
def test_the_error_is_the_spread_of_the_change_over_new_images(draw):
    rng = np.random.default_rng(0)
    changes, expected = zip(*(draw(rng) for _ in range(200)), strict=True)
    assert np.array([each[:2] for each in changes]) == pytest.approx(np.array(expected))
    spread = np.std([each.new - each.old for each in changes])
    assert np.mean([each.error for each in changes]) == pytest.approx(spread, rel=0.15)
