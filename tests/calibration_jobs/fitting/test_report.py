import numpy as np
import pytest

from laplace_serve.calibration_jobs.base.rows import Rows
from laplace_serve.calibration_jobs.fitting.calibration import calibrate
from laplace_serve.calibration_jobs.fitting.report import validation_warnings
from laplace_serve.calibration_jobs.fitting.statistics import fit_statistics
from laplace_serve.models.bundle.manifest import FitSettings
from support.layers import World


def ece_warnings(world, count, mislabelled=0.0, **options):
    settings = FitSettings(**options)
    statistics = fit_statistics(world.layer, Rows.of(world.draw(300)[0]), settings)
    validation, labels = world.draw(count)
    logits = world.layer.logits(validation.features)
    labels = np.where(world.rng.random(count) < mislabelled, logits.argmin(axis=1), labels)
    result = calibrate(statistics, Rows.of(validation), labels, settings)
    return [each for each in validation_warnings(result, "abcd") if "ECE" in each]


@pytest.mark.parametrize(
    ("classes", "options", "remedy"),
    [
        (4, {"mislabelled": 0.02}, "wrong labels"),
        (4, {"structure": "isotropic", "prior": 1.0}, "default --link and --prior"),
        (2, {"max_far_confidence": 0.8}, "--max-far-confidence"),
    ],
)
def test_a_calibration_that_is_worse_than_none_is_named_with_its_cause(classes, options, remedy):
    (warning,) = ece_warnings(World(classes), 10_000, **options)
    assert "made the ECE worse" in warning
    assert remedy in warning


def test_noise_in_the_ece_of_a_calibrated_network_is_no_reason_to_warn():
    world = World()
    assert sum(len(ece_warnings(world, 300)) for _ in range(30)) <= 1
