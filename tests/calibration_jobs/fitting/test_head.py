"""Tuning and the flag, on simulated features whose true probabilities are known."""

import numpy as np
import pytest

from laplace_serve.calibration_jobs.base.metrics import Outcomes, false_flag_interval
from laplace_serve.calibration_jobs.base.rows import Rows
from laplace_serve.calibration_jobs.fitting.calibration import calibrate
from laplace_serve.calibration_jobs.fitting.statistics import fit_statistics
from laplace_serve.models.base.backbone import Activations
from laplace_serve.models.base.errors import DataError
from laplace_serve.models.bundle.manifest import FitSettings
from laplace_serve.models.head.laplace import softmax
from support.layers import World


@pytest.mark.parametrize("structure", ["full", "kron"])
@pytest.mark.parametrize("sharpness", [0.4, 3])
def test_under_and_overconfident_networks_come_near_the_true_probabilities(sharpness, structure):
    world = World(sharpness=sharpness, spread=0.5)
    head = world.fit(structure=structure).head
    test, labels = world.draw(20_000)
    scores = head.score(test)
    ours = Outcomes.of(scores.probabilities, scores.class_index, labels)
    truth = Outcomes.of(softmax(scores.logits / sharpness), scores.class_index, labels)
    assert ours.nll() < 1.02 * truth.nll()
    assert ours.ece() < 0.025
    np.testing.assert_array_equal(scores.class_index, scores.logits.argmax(axis=1))
    np.testing.assert_array_equal(scores.class_index, scores.probabilities.argmax(axis=1))


def test_confidence_stays_bounded_far_from_the_data():
    world = World(sharpness=3, spread=0.5)
    head = world.fit().head
    features, stages = world.draw(500)[0]
    far, farther = (head.score(Activations(scale * features, stages)) for scale in (1e3, 1e5))
    assert far.map_confidence.mean() > 0.999
    assert 1 - far.probabilities.max(axis=1).mean() > 100 * (1 - far.map_confidence.mean()) + 0.01
    np.testing.assert_allclose(far.probabilities, farther.probabilities, atol=0.01)


def test_a_validation_set_with_no_errors_does_not_drive_confidence_to_one():
    world = World(spread=2)
    result = world.fit(val_count=100)
    assert result.after.correct.all()
    assert 0.95 < result.after.confidence.mean() < 0.999


def test_reusing_the_validation_set_adds_under_half_a_point_of_false_flags():
    world, settings = World(), FitSettings(structure="kron")
    statistics = fit_statistics(world.layer, Rows.of(world.draw(1000)[0]), settings)
    rates = []
    for _ in range(150):
        validation, labels = world.draw(499)
        head = calibrate(statistics, Rows.of(validation), labels, settings).head
        rates.append(np.mean(head.score(world.draw(2000)[0]).ood_p_value <= 0.05))
    assert abs(np.mean(rates) - 0.05) < 0.005
    low, high = false_flag_interval(499, 0.05)
    assert np.mean((low < np.array(rates)) & (np.array(rates) < high)) > 0.85


@pytest.mark.parametrize("fit_count", [1, 4, 30, 1000])
def test_the_flag_finds_outliers_even_with_fewer_images_than_features(fit_count):
    world = World(width=40)
    head = world.fit(fit_count=fit_count, val_count=300).head
    features, stages = world.draw(300)[0]
    odd = Activations(world.rng.permuted(features, axis=1), stages[:, ::-1] * 3)
    assert np.mean(head.score(odd).ood_p_value <= 0.05) > 0.8
    assert np.mean(head.score(Activations(features, stages)).ood_p_value <= 0.05) < 0.12


def test_an_overflowing_row_spoils_no_other():
    world = World()
    head = world.fit(val_count=100).head
    clean = world.draw(3)[0]
    features = clean.features.copy()
    features[1] = 1e30
    scores = head.score(Activations(features, clean.stages))
    assert scores.finite.tolist() == [True, False, True]
    np.testing.assert_array_equal(scores.probabilities[::2], head.score(clean).probabilities[::2])


def test_too_few_validation_images_say_how_many_are_needed():
    with pytest.raises(DataError, match=r"--false-flag-rate 0.01 needs at least 99 .* are 98"):
        World().fit(val_count=98, false_flag_rate=0.01)
