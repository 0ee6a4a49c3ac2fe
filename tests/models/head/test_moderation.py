import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax

from laplace_serve.models.head.head import members, widened
from laplace_serve.models.head.laplace import Moderation

SEEDS = st.integers(0, 10_000)


def case(seed, classes=7, signals=3, sharpness=4):
    rng = np.random.default_rng(seed)
    moderation = Moderation(rng.uniform(0, 0.3, 2 * signals), np.array([2.0, 4.0]))
    return moderation, rng.normal(0, sharpness, (40, classes)), rng.exponential(3, (40, signals))


@given(SEEDS)
def test_moderation_multiplies_the_divisor_of_the_logits(seed):
    moderation, logits, surprises = case(seed)
    mild, strong = moderation.weights.reshape(-1, 2).T
    terms = np.maximum(surprises - 1, 1) ** mild * np.maximum(surprises - 3, 1) ** strong
    factors = terms.prod(axis=1)
    moderated = moderation.apply(softmax(logits, axis=1), surprises)
    np.testing.assert_allclose(moderated, softmax(logits / factors[:, None], axis=1), rtol=1e-9)


@given(SEEDS)
def test_the_ranking_stays_and_more_surprise_never_raises_the_confidence(seed):
    moderation, logits, surprises = case(seed)
    before = softmax(logits, axis=1)
    some, more = (moderation.apply(before, each) for each in (surprises, surprises + 2))
    np.testing.assert_array_equal(more.argsort(axis=1), before.argsort(axis=1))
    assert (more.max(axis=1) <= some.max(axis=1) + 1e-12).all()
    assert (some.max(axis=1) <= before.max(axis=1) + 1e-12).all()


def test_an_ordinary_image_keeps_its_very_probabilities_whatever_its_batch_mates():
    moderation, logits, surprises = case(0)
    surprises[::2] = 1.99
    before = softmax(logits, axis=1)
    np.testing.assert_array_equal(moderation.apply(before, surprises)[::2], before[::2])


def test_a_certain_answer_to_an_absurd_input_is_moderated_too():
    moderation = Moderation(np.ones(2), np.array([3.0]))
    (moderated,) = moderation.apply(np.array([[0.0, 1.0, 0.0]]), np.array([[1e30, np.inf]]))
    assert moderated.sum() == pytest.approx(1)
    assert 1 / 3 < moderated[1] < 0.5


@given(SEEDS, st.floats(0.5, 0.99), st.floats(0, 0.5))
def test_a_set_grows_by_the_classes_that_best_restore_its_probability(seed, coverage, threshold):
    moderation, logits, surprises = case(seed)
    before = softmax(logits, axis=1)
    after = moderation.apply(before, surprises)
    inside = members(before, before.argmax(axis=1), np.full(7, threshold))
    for row, grown in enumerate(widened(inside, before, after, coverage)):
        expected, wanted = inside[row].copy(), min(before[row, inside[row]].sum(), coverage)
        missing = wanted - after[row, expected].sum()
        others = [index for index in np.argsort(-after[row]) if not expected[index]]
        misses = [abs(missing - after[row, others[:n]].sum()) for n in range(len(others) + 1)]
        expected[others[: np.argmin(misses)]] = missing > 1e-6
        np.testing.assert_array_equal(grown, expected)
