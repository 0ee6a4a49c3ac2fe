import numpy as np
import pytest
from scipy import stats

from laplace_serve.models.head.flag import Reference
from laplace_serve.service.monitoring.drift import flag_limit, rate_bound, source_shares

BUDGET = 0.02 / 1440
VOLUMES = np.unique(np.r_[1:400, np.geomspace(400, 1e7, 60)].astype(int))


@pytest.mark.parametrize("shares", [1, source_shares(1), source_shares(21), source_shares(1000)])
@pytest.mark.parametrize("bound", [1e-4, 0.002, 0.015, 0.06, 0.2, 0.5, 0.9])
def test_the_limit_is_never_below_the_exact_quantile_and_stays_near_it(bound, shares):
    limit = np.floor(flag_limit(VOLUMES, bound, shares=shares))
    assert (stats.binom.sf(limit, VOLUMES, bound) <= BUDGET / shares).all()
    exact = stats.binom.isf(BUDGET / shares, VOLUMES, bound)
    if bound <= 0.5:  # Above, the formula drops its negative skew term, to stay safe.
        assert (limit - exact <= 5 + 0.02 * (exact - VOLUMES * bound)).all()


@pytest.mark.parametrize("burst", [2, 30])
def test_runs_of_copies_break_the_plain_limit_and_not_the_one_for_bursts(burst):
    runs = np.array([10, 100, 10_000])

    def chance(**options):
        return stats.binom.sf(flag_limit(runs * burst, 0.06, **options) // burst, runs, 0.06)

    assert (chance() > 10 * BUDGET).all()
    assert (chance(burst=burst) <= BUDGET).all()


def real_rates(class_shares, size, rate, levels=None):
    """The real false-flag rate and its bound, for many calibration sets of uniform scores."""
    rng, classes = np.random.default_rng(0), np.arange(len(class_shares))

    def tied(scores):
        return np.floor(scores * levels) if levels else scores

    grid = tied(np.linspace(0, 1, 2000, endpoint=False))
    for _ in range(1000):
        predicted = rng.choice(classes, size, p=class_shares)
        reference = Reference.of(tied(rng.random(size)), predicted, classes)
        rates = [(reference.p_values(grid, np.full(len(grid), c)) <= rate).mean() for c in classes]
        yield np.dot(rates, class_shares), rate_bound(reference.group_sizes, rate)


@pytest.mark.parametrize(
    ("class_shares", "size", "levels", "least"),
    [([1], 100, None, 0.008), ([0.8, 0.15, 0.05], 800, None, 0.008), ([1], 300, 25, 0)],
    ids=["pooled", "per-class", "ties"],
)
def test_the_bound_fails_for_one_calibration_set_in_fifty(class_shares, size, levels, least):
    failures = np.mean(
        [real > bound for real, bound in real_rates(class_shares, size, 0.05, levels)]
    )
    assert least <= failures <= 0.033  # three standard errors from 0.02


def test_the_bound_is_never_below_the_chosen_rate():
    assert rate_bound(np.full(100, 38), 0.05) == 0.05  # though each class flags only 1 in 39
