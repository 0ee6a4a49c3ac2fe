"""The options for binary models: a cap on confidence, and a decision threshold."""

import logging
import re
from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit, logit

from laplace_serve.calibration_jobs.fitting.tuning import Tuner
from laplace_serve.models import Predictor
from laplace_serve.models.base.errors import SettingsError
from laplace_serve.models.head.laplace import Predictive, margin_of, softmax
from support.layers import World, posterior_of
from support.toy import fit_toy, toy_images, toy_logits

CAP = 0.8
OPTIONS = {
    **{name: {"structure": name} for name in ("full", "kron", "diag", "isotropic")},
    "feature-covariance": {"structure": "feature-covariance"},
    "factored": {"damping": "factored"},
    "offsets": {"class_offsets": True},
    "offsets and a fixed prior": {"class_offsets": True, "prior": 1.0},
    "threshold": {"decision_threshold": 0.2},
    "fewer images than features": {"fit_count": 5},
    "the same with a tiny prior": {"fit_count": 5, "prior": 1e-4},
}


def binary_world(logits, bias=True):
    world = World(2, sharpness=3, spread=0.5, shares=[0.95, 0.05], one_logit=logits == 1)
    if not bias:
        world.layer = replace(world.layer, bias=None)
    return world


def most_confident_features(head):
    """Where z peaks: along C⁻¹m, for z = mᵀφ̃ / √(φ̃ᵀCφ̃) and φ̃ = [φ, 1]."""
    layer, link = head.layer, head.predictive
    shift = sum(margin_of(part) for part in (layer.bias, link.offsets) if part is not None)
    mean = np.append(margin_of(layer.weight), shift).astype(float)
    arrays = {k: v.astype(float) for k, v in vars(link.posterior).items() if np.ndim(v)}
    public = {name: array for name, array in arrays.items() if not name.startswith("_")}
    covariance = replace(link.posterior, **public).margin_covariance()
    spread = np.pi / 8 * link.covariance_scale * np.pad(covariance, (0, int(layer.bias is None)))
    spread[-1, -1] += link.temperature**2
    peak = np.linalg.solve(spread, mean)
    return peak[:-1] / (peak[-1] or 1e-9)


def confidence_of(head, features):
    features, link = features.astype(np.float32), head.predictive
    return link.probabilities(features, head.layer.logits(features), link.variance(features))


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("logits", [1, 2])
@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_no_input_exceeds_the_cap_and_some_input_comes_close(options, logits, bias):
    world = binary_world(logits, bias)
    head = world.fit(**{"fit_count": 200, "val_count": 300} | options, max_far_confidence=CAP).head
    directions = np.vstack([most_confident_features(head), world.draw(50)[0].features])
    scales = [0, *(sign * 10.0**power for power in range(-3, 7) for sign in (1, -1))]
    highest = max(confidence_of(head, scale * directions).max() for scale in scales)
    assert highest <= CAP
    # Σ is never narrowed, so a posterior that is wide enough already stays below the cap.
    assert highest > CAP - 0.01 or head.predictive.covariance_scale == 1


def test_a_cap_that_holds_already_changes_nothing():
    free, capped = (
        binary_world(1).fit(structure="isotropic", prior=0.01, max_far_confidence=cap).fitted
        for cap in (None, 0.99)
    )
    assert capped == free


def test_the_prior_is_chosen_again_to_make_the_cap_cheaper():
    world = binary_world(1)
    (features, _), labels = world.draw(500)
    start = Predictive(replace(posterior_of(world.layer, features, "full"), prior=1e4))
    tuner, logits = Tuner(world.layer, start, features, labels), world.layer.logits(features)

    def nll(retune):
        link = tuner.cap_confidence(start, 0.99, retune)
        found = link.probabilities(features, logits, link.variance(features))
        return -np.log(found[np.arange(500), labels]).mean()

    assert nll(retune=True) < 0.99 * nll(retune=False)


def test_a_bundle_keeps_the_cap_and_the_fit_reports_its_cost(tmp_path, caplog):
    with caplog.at_level(logging.INFO, "laplace_serve"):
        predictor = Predictor.load(fit_toy(tmp_path, 1, max_far_confidence=CAP))
    free, capped = map(float, re.search(r"NLL from (\S+) to (\S+)", caplog.text).groups())
    assert free < capped == pytest.approx(predictor.manifest.validation.after.nll, abs=0.005)
    noise = np.random.default_rng(0).normal(size=(50, 3, 16, 16)).astype(np.float32)
    scores = predictor.score(2000 * noise)
    assert scores.probabilities.max() <= CAP < 0.99 < scores.map_confidence.mean()


@pytest.mark.parametrize("option", ["max_far_confidence", "decision_threshold"])
def test_binary_options_are_refused_for_more_classes(option):
    with pytest.raises(SettingsError, match="is for binary models"):
        World(classes=3).fit(**{option: 0.7})


@pytest.mark.parametrize(("logits", "threshold"), [(1, 0.1), (2, 0.9)])
def test_the_threshold_sets_the_label_and_the_answer_follows_it(logits, threshold, tmp_path):
    predictor = Predictor.load(fit_toy(tmp_path, logits, decision_threshold=threshold))
    images, _ = toy_images(300, class_count=2)
    margins = margin_of(toy_logits(images, logits).T)
    labels = margins > logit(threshold)
    assert (labels != (margins > 0)).sum() > 5
    for result, label, margin in zip(predictor.predict_batch(images), labels, margins, strict=True):
        top = {entry["class_index"]: entry["probability"] for entry in result["top"]}
        assert result["class_index"] == label
        assert result["confidence"] == top[label]
        assert (result["confidence"] < 0.5) == (label != (margin > 0))
        assert result["map_confidence"] == pytest.approx(
            expit(margin if label else -margin), abs=1e-4
        )
        assert result["label"] in result["prediction_set"]
        assert list(top.values()) == sorted(top.values(), reverse=True)


def test_sets_keep_their_coverage_when_the_threshold_makes_the_label_often_wrong():
    world = World(2, spread=0.3, one_logit=True)
    head = world.fit(val_count=3000, decision_threshold=0.05).head
    test, truth = world.draw(10_000)
    scores = head.score(test)
    np.testing.assert_array_equal(scores.class_index, softmax(scores.logits)[:, 1] > 0.05)
    assert np.mean(scores.class_index == truth) < 0.75
    assert scores.in_set[np.arange(len(truth)), truth].mean() == pytest.approx(0.9, abs=0.02)
