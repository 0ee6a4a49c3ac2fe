import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest

from laplace_serve.calibration_jobs.fitting.decision import Ranking, images_for_promise
from laplace_serve.models.head.head import NEVER


def ranking(rng, count, overconfidence=1.0):
    """An image at u in 0–1 is wrong with probability 0.4 u⁴: above 1 − 0.4 t⁴, 0.08 t⁴ are."""
    risk = 0.4 * rng.random(count) ** 4
    correct = rng.random(count) > risk
    return Ranking.of(1 - risk / overconfidence, correct, np.zeros(count, bool))


@pytest.mark.parametrize(("count", "overconfidence"), [(500, 1), (2000, 1), (2000, 3), (2000, 0.5)])
def test_the_promise_holds_in_nine_draws_of_ten_even_if_the_confidence_is_off(
    count, overconfidence
):
    rng = np.random.default_rng(0)
    found = np.array([ranking(rng, count, overconfidence).threshold(0.02) for _ in range(600)])
    true_errors = np.maximum(1 - found, 0) * overconfidence / 5
    assert np.mean(true_errors <= 0.02) >= 0.9
    accepted = (true_errors / 0.08) ** 0.25  # 0.71 is the most that the promise allows
    assert accepted.mean() > (0.45 if count == 500 else 0.6)


@given(st.integers(0, 10_000), st.floats(0.01, 0.5), st.sampled_from([1, 2, 9]))
def test_a_threshold_passes_the_exact_binomial_test_with_ties_and_flags(seed, max_error, decimals):
    rng = np.random.default_rng(seed)
    confidence = (1 - 0.5 * rng.random(400) ** 4).round(decimals)
    correct, flagged = rng.random(400) < confidence, rng.random(400) < 0.05
    threshold = Ranking.of(confidence, correct, flagged).threshold(max_error)
    accepted = (confidence >= threshold) & ~flagged
    if threshold != NEVER:
        test = binomtest(int((~correct[accepted]).sum()), int(accepted.sum()), max_error, "less")
        assert test.pvalue <= 0.1


def test_two_percent_takes_114_images_with_no_error():
    def threshold(count):
        confidence = np.linspace(1, 0.99, count)
        return Ranking.of(confidence, np.ones(count, bool), np.zeros(count, bool)).threshold(0.02)

    assert (threshold(113), threshold(114)) == (NEVER, 0.99)
    assert images_for_promise(0.02, false_flag_rate=0.05) == 120


def test_the_table_has_the_chosen_budget_and_counts_flagged_images_as_not_accepted():
    flagged = np.arange(1000) % 10 == 0
    budgets = Ranking.of(np.linspace(1, 0.99, 1000), np.ones(1000, bool), flagged).budgets(0.001)
    assert budgets.errors.tolist() == [0.001, 0.01, 0.02, 0.05, 0.1]
    assert budgets.shares.tolist() == [0, 0.9, 0.9, 0.9, 0.9]


def test_the_images_said_to_be_needed_usually_do_prove_the_promise():
    def steady(count, rng=None):
        correct = np.arange(count) % 100 != 50 if rng is None else rng.random(count) > 0.01
        return Ranking.of(np.linspace(0.991, 0.989, count), correct, np.zeros(count, bool))

    assert steady(200).threshold(0.02) == NEVER
    needed, rng = steady(200).images_to_prove(0.02), np.random.default_rng(0)
    assert needed < 5000
    assert np.mean([steady(needed, rng).threshold(0.02) != NEVER for _ in range(100)]) > 0.7
    assert steady(2000).images_to_prove(0.005) is None
