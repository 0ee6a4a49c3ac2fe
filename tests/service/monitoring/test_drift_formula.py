import tracemalloc
from collections import Counter

import numpy as np
import pytest
from scipy import stats

from laplace_serve.models.head.flag import Reference
from laplace_serve.service.monitoring.drift_window import (
    Counts,
    Window,
    flag_limit,
    rate_bound,
    source_shares,
)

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


def test_the_window_forgets_after_five_minutes():
    now = 0
    window = Window(lambda: now)
    for now in range(1000):  # noqa: B007
        window.add("gate", flagged=True)
        window.add("gate", flagged=False)
    assert window.by_source() == {"gate": Counts(600, 300, classes=Counter({0: 600}))}
    now += 299
    assert window.by_source() == {"gate": Counts(2, 1, classes=Counter({0: 2}))}
    now += 1
    assert window.by_source() == {}


@pytest.mark.parametrize(
    ("seconds", "step"),
    [(1, 1), (300, 1), (301, 10), (3600, 10), (3601, 300), (86400, 300), (100_000, 21600)],
)
def test_a_window_holds_its_images_and_less_than_a_step_more(seconds, step):
    rng, now, sent = np.random.default_rng(0), 0, []
    window = Window(lambda: now)
    # Three days, with busy hours and silences. A new source comes each day.
    for gap in rng.choice([0, 1, 7, 200, 4000], 3000, p=[0.3, 0.4, 0.2, 0.08, 0.02]).tolist():
        now += gap
        source, reasons = str(rng.integers(now // 86400 + 1)), ["darker", "blank"][: gap % 3]
        window.add(source, flagged=bool(reasons), confidence=0.5, reasons=reasons)
        sent.append((now, source, reasons))
        if len(sent) % 100 == 0:
            expected, start = {}, (now - seconds + 1) // step * step
            for _, source, reasons in (each for each in sent if each[0] >= start):
                expected.setdefault(source, Counts())
                expected[source] += Counts(1, bool(reasons), 0.25, Counter(reasons), Counter([0]))
            assert window.by_source(seconds) == expected


def test_a_window_s_memory_is_bounded_for_each_source():
    now, sources = 0, 100
    window = Window(lambda: now)
    tracemalloc.start()
    for now in [*range(0, 200_000, 100), *range(200_000, 204_000)]:
        window.add(str(now // 100 % sources), flagged=False)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < sources * 85_000
    assert len(window.by_source(86400)) == sources
