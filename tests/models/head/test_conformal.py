import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from laplace_serve.models.head.flag import Reference, Tails, images_needed, pool_classes
from laplace_serve.models.head.head import members, set_thresholds

tied_scores = st.lists(st.integers(0, 6), min_size=2, max_size=40).map(lambda s: np.array(s, float))


def p_value(held_out, score):
    zeros = np.zeros(len(held_out), int)
    return Reference.of(held_out, zeros, zeros[:1]).p_values(np.array([score]), zeros[:1])[0]


@given(tied_scores, st.integers(-1, 7))
def test_the_p_value_counts_held_out_scores_at_least_as_high(held_out, score):
    assert p_value(held_out, score) == (1 + (held_out >= score).sum()) / (len(held_out) + 1)


@given(tied_scores, st.floats(0.01, 0.99))
def test_ties_never_raise_the_rate(scores, rate):
    flagged = [p_value(np.delete(scores, i), score) <= rate for i, score in enumerate(scores)]
    assert np.mean(flagged) <= rate


@given(st.floats(1e-4, 0.5))
def test_images_needed_is_the_fewest_that_can_flag(rate):
    needed = images_needed(rate)
    assert 1 / (needed + 1) <= rate < 1 / needed


@given(st.lists(st.integers(0, 60), min_size=2, max_size=12).filter(lambda c: sum(c) >= 19))
def test_pooling_leaves_no_group_too_small(counts):
    counts = np.array(counts)
    groups = pool_classes(counts, 19)
    assert np.bincount(groups, counts).min() >= 19
    assert len(set(groups)) >= (counts >= 19).sum()


def test_each_group_ranks_against_its_own_images():
    reference = Reference.of(
        np.array([10.0, 1, 11, 2]), np.array([1, 0, 1, 2]), np.array([0, 1, 0])
    )
    p_values = reference.p_values(np.full(3, 5.0), np.arange(3))
    np.testing.assert_allclose(p_values, [1 / 3, 1, 1 / 3])


def test_surprise_is_minus_log_p_and_keeps_growing():
    tails = Tails.of(np.random.default_rng(0).exponential(size=(50_000, 1)))
    points = np.array([[0.5], [2], [4], [40]])
    np.testing.assert_allclose(tails.surprises(points), points, rtol=0.05)


def test_a_constant_signal_has_a_finite_surprise():
    assert np.isfinite(Tails.of(np.ones((30, 1))).surprises(np.array([[0.0], [1], [2]]))).all()


@pytest.mark.parametrize("coverage", [0.5, 0.8, 0.95])
def test_sets_hold_the_label_and_cover_each_left_out_image_often_enough(coverage):
    rng = np.random.default_rng(0)
    probabilities = rng.dirichlet(np.full(6, 0.4), 200)
    truth = np.array([rng.choice(6, p=row) for row in probabilities])
    predicted, true_probability = probabilities.argmax(axis=1), probabilities[np.arange(200), truth]
    covered = []
    for i in range(200):
        others = (np.delete(array, i) for array in (true_probability, truth, predicted))
        thresholds = set_thresholds(*others, np.zeros(6, int), coverage)
        inside = members(probabilities[i : i + 1], predicted[i : i + 1], thresholds)[0]
        assert inside[predicted[i]]
        covered.append(inside[truth[i]])
    assert coverage <= np.mean(covered) <= max(coverage, np.mean(predicted == truth)) + 0.01
