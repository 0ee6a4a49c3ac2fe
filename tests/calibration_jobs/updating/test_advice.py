from types import SimpleNamespace

import numpy as np
import pytest

from laplace_serve.calibration_jobs.updating import report
from laplace_serve.models.bundle.bundle import read_manifest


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
