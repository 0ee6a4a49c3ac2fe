import numpy as np
import pytest

from laplace_serve.models.head.flag import Reference
from laplace_serve.service.monitoring.drift import ExpectedMix, flag_limit, rate_bound


def draw(rng, shares, count):
    """Predicted classes and their scores. Class 0 is flagged far more often than the rest."""
    predicted = rng.choice(len(shares), count, p=shares / shares.sum())
    return predicted, rng.normal(size=count) + (predicted == 0)


def fitted(rng, shares, count):
    predicted, scores = draw(rng, shares, count)
    reference = Reference.of(scores, predicted, np.zeros(len(shares), int))
    return reference, ExpectedMix(reference, list(map(str, range(len(shares)))), 0.05)


@pytest.mark.parametrize(
    ("classes", "validation"), [(2, 200), (10, 200), (1000, 500), (1000, 5000)]
)
def test_usual_traffic_is_quiet_whatever_the_validation_set_drew(classes, validation):
    rng, shares = np.random.default_rng(0), 1 / np.arange(1, classes + 1)
    alarms = [
        expected.compare(rng.multinomial(images, shares / shares.sum()), 0).changed
        for _, expected in (fitted(rng, shares, validation) for _ in range(100))
        for images in (5, 100, 1_000_000)
    ]
    assert sum(alarms) <= 1


def test_a_class_that_is_five_times_as_common_is_named_and_its_flags_are_no_drift():
    rng, shares, named, plain, allowed = np.random.default_rng(0), np.ones(10), 0, 0, 0
    for _ in range(100):
        reference, expected = fitted(rng, shares, 500)
        predicted, scores = draw(rng, np.r_[5, shares[1:]], 20_000)
        flagged = reference.p_values(scores, predicted) <= 0.05
        mix = expected.compare(np.bincount(predicted), flagged.sum())
        first = mix.moved[0]
        named += (first.label, first.share) == ("0", pytest.approx(5 / 14, abs=0.03))
        assert first.usual_share == np.mean(reference.predicted == first.class_index)
        bound = rate_bound(reference.group_sizes, 0.05)
        plain += flagged.sum() > flag_limit(20_000, bound)
        allowed += flagged.sum() > flag_limit(20_000, bound + mix.ood_rate_allowance)
        assert mix.ood_rate_allowance < 0.15
    assert named == 100
    assert allowed <= 1 < 50 < plain


def test_outliers_that_crowd_into_one_class_get_no_allowance():
    expected = fitted(np.random.default_rng(0), np.ones(10), 500)[1]
    mix = expected.compare(np.bincount([0] * 100, minlength=10), flags=100)
    assert (mix.changed, mix.ood_rate_allowance) == (True, 0)


def test_a_burst_counts_once():
    rng = np.random.default_rng(0)
    expected, counts = fitted(rng, np.ones(10), 2000)[1], 30 * rng.multinomial(20, [0.1] * 10)
    assert [expected.compare(counts, 0, burst).changed for burst in (1, 30)] == [True, False]
