from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.stats import binomtest

from laplace_serve.calibration_jobs import update
from laplace_serve.calibration_jobs.updating import report
from laplace_serve.models.bundle.bundle import read_manifest
from laplace_serve.models.comparison import judge_trial
from laplace_serve.models.head.update import Trial
from support.toy import toy_images


@pytest.fixture(scope="module")
def result(tiny_bundle, tmp_path_factory):
    images, labels = toy_images(60, seed=1)
    out = tmp_path_factory.mktemp("report") / "new"
    return update(tiny_bundle, (images.swapaxes(1, 2) // 2, labels), out=out, source="<b>")


def test_the_tables_have_exact_intervals_and_a_notebook_shows_them(result):
    figures, _, classes, verdict = result.describe()
    right = (result.trial.predicted[1] == result.trial.labels).sum()
    low, high = binomtest(right, 60).proportion_ci()
    assert figures.rows[0][2:4] == [f"{right / 60:.1%} ({100 * low:.0f}-{high:.0%})", "better"]
    assert sum(int(row[1]) for row in classes.rows) == 60
    assert verdict.startswith("Verdict: nothing is clearly worse")
    page = result._repr_html_()
    assert (figures.rows[0][2] in page, "&lt;b&gt;" in page, "<b>" in page) == (True, True, False)
    assert len(repr(result)) < 100


def test_of_a_thousand_classes_the_one_that_is_lost_leads_a_short_table(result):
    labels = np.arange(15_000) % 1000
    predicted = np.array([labels, np.where(labels == 700, 0, labels)])
    trial = Trial(labels, predicted, np.ones(predicted.shape), predicted < 0, predicted < 0)
    head = result.manifest.model_copy(update={"classes": tuple(map(str, range(1000)))})
    judged = judge_trial(trial, head, head, has_changed=False, is_stopped=False)
    *_, classes, rest, verdict = replace(
        result, manifest=head, trial=trial, verdict=judged
    ).describe()
    assert (len(classes.rows), classes.rows[0][0], classes.rows[0][-1]) == (20, "700", "worse")
    assert rest.startswith("The other 980 classes")
    assert "Accuracy on '700' fell from 100.0% to 0.0%" in verdict


@pytest.mark.parametrize(
    ("ece", "chance_ece", "warnings"), [(0.04, 0.01, 0), (0.09, 0.06, 0), (0.09, 0.03, 1)]
)
def test_an_ece_is_poor_if_it_is_large_and_beyond_chance(ece, chance_ece, warnings):
    after = SimpleNamespace(ece=ece, chance_ece=chance_ece)
    assert len(list(report.poor_calibration_warnings(after))) == warnings


@pytest.mark.parametrize(("flags", "images", "warnings"), [(3, 20, 0), (80, 999, 0), (60, 300, 1)])
def test_flags_are_lost_only_far_above_the_rate(tiny_bundle, flags, images, warnings):
    old, new = np.arange(images) < flags, np.zeros(images, bool)
    assert len(list(report.lost_flag_warnings(read_manifest(tiny_bundle), old, new))) == warnings
