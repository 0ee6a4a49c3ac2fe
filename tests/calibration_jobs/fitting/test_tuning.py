"""Each way to choose the prior, with each structure and link."""

from itertools import product

import numpy as np
import pytest

from laplace_serve.calibration_jobs.fitting.report import validation_warnings
from laplace_serve.calibration_jobs.fitting.tuning import Tuner
from laplace_serve.models import Predictor
from laplace_serve.models.base.backbone import LastLayer
from laplace_serve.models.base.errors import SettingsError
from laplace_serve.models.head.laplace import Predictive
from support.layers import World, posterior_of, random_features
from support.toy import fit_toy, toy_images, toy_logits

KINDS = [(name, "exact") for name in ("isotropic", "full", "kron", "diag", "feature-covariance")]
KINDS.append(("kron", "factored"))
LINKS = ["shared", "probit", "mc"]
PRIORS = ["nll", "mmc", 2.5, "marglik"]
# Every structure meets every link, while prior rules and logit counts take turns.
SETTINGS = [
    (*kind, link, PRIORS[turn % 4], 1 + (turn + turn // 3) % 3)
    for turn, (kind, link) in enumerate(product(KINDS, LINKS))
]


@pytest.mark.parametrize(("structure", "damping", "link", "prior", "logits"), SETTINGS)
def test_a_bundle_keeps_the_labels_and_answers_as_it_did_in_the_fit(
    structure, damping, link, prior, logits, tmp_path
):
    options = {"structure": structure, "damping": damping, "link": link, "prior": prior}
    predictor = Predictor.load(fit_toy(tmp_path, logits, **options))
    images = np.load(tmp_path / "inputs" / "val.npz")["images"]
    results, own = predictor.predict_batch(images), toy_logits(images, logits)
    labels = own[:, 0] > 0 if logits == 1 else own.argmax(axis=1)
    np.testing.assert_array_equal([result["class_index"] for result in results], labels)
    confidence = [result["confidence"] for result in results]
    assert np.mean(confidence) == pytest.approx(
        predictor.manifest.validation.after.mean_confidence, abs=1e-5
    )
    assert predictor.predict(images[7])["confidence"] == pytest.approx(confidence[7], abs=1e-5)
    if prior == 2.5:
        assert predictor.manifest.fitted.prior_precision == 2.5


def test_two_fits_with_the_mc_link_give_the_same_answers(tmp_path):
    images, _ = toy_images(5)
    first, second = (
        [r["top"] for r in Predictor.load(fit_toy(folder, link="mc")).predict_batch(images)]
        for folder in (tmp_path / "a", tmp_path / "b")
    )
    assert first == second


@pytest.mark.parametrize("link", LINKS)
@pytest.mark.parametrize("structure", ["full", "kron", "isotropic"])
def test_mmc_lowers_the_mean_confidence_by_nearly_three_points(structure, link, caplog):
    world = World(sharpness=3, spread=0.5)
    result = world.fit(60, 200, structure=structure, link=link, prior="mmc")
    assert 0.029 < result.before.confidence.mean() - result.after.confidence.mean() <= 0.03
    assert "--prior mmc" not in caplog.text


def test_mmc_says_when_no_prior_can_lower_the_confidence_that_far(caplog):
    result = World().fit(20_000, 200, prior="mmc")
    assert result.before.confidence.mean() - result.after.confidence.mean() < 0.01
    assert "--prior mmc: even the smallest" in caplog.text


@pytest.mark.parametrize(("bias", "warns"), [(1.0, False), (80.0, True)])
def test_marglik_says_when_it_has_no_optimum(bias, warns, caplog):
    layer, features = LastLayer(np.ones((1, 5)), np.array([bias])), random_features(50)
    start = Predictive(posterior_of(layer, features, "full"))
    Tuner(layer, start, features, np.arange(50) % 2).tune("marglik")
    assert ("found no optimum" in caplog.text) == warns


def test_marglik_is_refused_for_a_posterior_that_ignores_the_data():
    with pytest.raises(SettingsError, match="no optimum for --structure isotropic"):
        World().fit(structure="isotropic", prior="marglik")


@pytest.mark.parametrize("sharpness", [0.4, 3])
def test_nll_gives_up_little_to_temperature_scaling_and_keeps_its_floor(sharpness):
    result = World(sharpness=sharpness, spread=0.5).fit(100)
    temperature, nll = result.sample.best_temperature()
    assert result.after.nll() < 1.006 * nll
    assert temperature / 2 <= result.fitted.temperature < temperature


@pytest.mark.parametrize(("sharpness", "fault"), [(0.4, "underconfident"), (3, "overconfident")])
def test_a_link_with_no_temperature_says_when_no_prior_can_calibrate_it(sharpness, fault):
    def advice(link):
        result = World(sharpness=sharpness, spread=0.5).fit(5000, link=link)
        return " ".join(validation_warnings(result, list("abcd")))

    assert f"The bundle is {fault}" in advice("mc")
    assert "The bundle is" not in advice("shared")
