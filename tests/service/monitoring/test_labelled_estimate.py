import numpy as np
import pytest

from laplace_serve.service.monitoring.drift import corrected, correction
from laplace_serve.service.monitoring.flagged.sample import gapless


@pytest.mark.parametrize("share", [0.05, 0.3, 0.6, 0.8, 0.9])
def test_labels_that_were_picked_hardly_ever_count(share):
    rng = np.random.default_rng(0)
    assert sum(gapless(rng.random(2000) < share).any() for _ in range(200)) <= 4


def test_sittings_count_among_picked_labels_and_with_a_few_skips():
    has_label = np.random.default_rng(0).random(2000) < 0.1
    has_label[500:600] = has_label[1500:1560] = True
    has_label[[530, 570]] = False
    covered = gapless(has_label)
    assert covered[500:600].all()
    assert covered[1500:1560].all()
    assert covered.sum() < 170


@pytest.mark.parametrize("labels", [20, 100, 300])
@pytest.mark.parametrize(
    ("free", "margin", "truth"),
    [(0.9, 0.04, 0.9), (0.72, 0.15, 0.65), (0.72, 0.15, 0.49), (0.95, 0.03, 0.5)],
)
def test_the_corrected_interval_holds_the_truth_also_where_the_first_missed_it(
    free, margin, truth, labels
):
    rng, now = (
        np.random.default_rng(0),
        {"value": free, "low": free - margin, "high": free + margin},
    )
    found = [
        corrected(now, 5000, [correction(now, free, right.tolist(), 5000, (1, 1))])
        for right in rng.random((300, labels)) < truth
    ]
    assert np.mean([each["low"] <= truth <= each["high"] for each in found]) > 0.7
    if labels == 300:
        assert np.mean([each["low"] <= truth <= each["high"] for each in found]) > 0.9
        assert np.mean([each["high"] - each["low"] for each in found]) < 0.125
        assert np.mean([each["value"] for each in found]) == pytest.approx(truth, abs=0.015)


def test_labels_from_before_a_further_fall_do_not_hide_it():
    now = {"value": 0.2, "low": 0, "high": 0.45}
    found = corrected(now, 500, [correction(now, 0.8, [True] * 180 + [False] * 20, 500, (1, 1))])
    assert found["high"] < 0.5


def test_labels_for_a_sliver_of_the_window_leave_a_lopsided_interval_as_it_is():
    now = {"value": 0.6, "low": 0.3, "high": 0.7}
    sliver = correction(now, 0.6, [True, False] * 50, 100, (1, 1))
    assert corrected(now, 100_000, [sliver]) == pytest.approx(now, abs=0.001)
