"""The two sequential tests, on simulated scores and labels."""

from itertools import accumulate

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from laplace_serve.calibration_jobs.fitting.decision import rank_offsets
from laplace_serve.models.head.flag import Reference
from laplace_serve.models.head.guard import ChangeTest, Stream, is_over_budget


def draw(rng, labels, classes, shift=0.0):
    """Predicted classes and scores. Class 0 is hard, errors score high, and classes differ."""
    wrong = rng.random(len(labels)) < np.where(labels == 0, 0.3, 0.05)
    predicted = (labels + wrong * rng.integers(1, classes, len(labels))) % classes
    return predicted, rng.normal(shift + 1.5 * wrong + 0.4 * (predicted % 2))


def fitted(rng, classes, count=200):
    labels = rng.integers(classes, size=count)
    predicted, scores = draw(rng, labels, classes)
    reference = Reference.of(scores, predicted, np.zeros(classes, int))
    return ChangeTest(reference, rank_offsets(reference, scores, predicted, labels))


def doubts(test, predicted, scores, stream=None, burst=1):
    stream = stream or Stream()
    pairs = zip(predicted.tolist(), scores.tolist(), strict=True)
    return np.array([test.add(stream, *pair, burst) for pair in pairs])


@pytest.mark.parametrize("classes", [2, 7, 100])
@pytest.mark.parametrize("order", ["shuffled", "sorted", "lopsided"])
def test_under_one_clean_image_in_a_hundred_is_held(classes, order):
    rng, held = np.random.default_rng(0), []
    for _ in range(40):
        weights = np.where(np.arange(classes) == 0, 5 if order == "lopsided" else 1, 1)
        labels = rng.choice(classes, 1500, p=weights / weights.sum())
        labels = np.sort(labels) if order == "sorted" else labels
        held.append(doubts(fitted(rng, classes), *draw(rng, labels, classes)))
    assert np.mean(held) <= 0.01


@pytest.mark.parametrize("classes", [2, 7, 100])
def test_a_change_is_noticed_and_held_until_it_is_mended(classes):
    rng = np.random.default_rng(1)
    for _ in range(20):
        test, stream = fitted(rng, classes, 500), Stream()
        changed, mended = (
            doubts(test, *draw(rng, rng.integers(classes, size=600), classes, shift), stream)
            for shift in (1.2, 0)
        )
        assert changed[100:].all()
        assert mended[:20].all()
        assert not mended[400]


def test_near_copies_count_as_one_draw():
    rng = np.random.default_rng(2)
    test = fitted(rng, 7, 500)
    frames = [np.repeat(each, 25) for each in draw(rng, rng.integers(7, size=300), 7)]
    assert doubts(test, *frames).mean() > 0.05
    assert not doubts(test, *frames, burst=25).any()


def test_scores_that_all_tie_are_no_change():
    zeros = np.zeros(500, int)
    test = ChangeTest(Reference.of(np.ones(500), zeros, np.zeros(3, int)))
    assert not doubts(test, zeros, np.ones(500)).any()


@given(st.lists(st.booleans(), max_size=60), st.sampled_from([0.01, 0.05, 0.3]))
def test_the_audit_is_its_recursion_and_an_error_only_adds_evidence(wrong, budget):
    def wealths(odds):
        rate = odds * budget / (1 - budget + odds * budget)
        gains = [rate / budget if each else (1 - rate) / (1 - budget) for each in wrong]
        return list(accumulate(gains, lambda wealth, gain: (wealth + 1) * gain, initial=0))

    expected = np.mean([wealths(odds) for odds in (2.5, 5, 12)], axis=0).max() >= 100_000
    assert is_over_budget(np.array(wrong, bool), budget) == expected
    more = np.array(wrong, bool) | (np.arange(len(wrong)) % 7 == 0)
    assert is_over_budget(more, budget) >= expected


def test_the_audit_stops_four_times_the_budget_soon_even_after_a_good_year():
    rng = np.random.default_rng(3)
    assert np.mean([is_over_budget(rng.random(80) < 0.2, 0.05) for _ in range(400)]) > 0.5
    assert is_over_budget(np.append(np.zeros(100_000, bool), rng.random(250) < 0.2), 0.05)


def test_the_audit_seldom_stops_errors_at_the_budget():
    rng = np.random.default_rng(4)
    assert np.mean([is_over_budget(rng.random(10_000) < 0.05, 0.05) for _ in range(200)]) <= 0.1
