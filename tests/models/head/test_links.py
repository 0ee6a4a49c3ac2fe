"""The links against their formulas, and `mc` against a large sample of dense weights."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit

from laplace_serve.models.base.backbone import in_float32
from laplace_serve.models.head.laplace import Predictive, fixed_draws, softmax
from support.layers import posterior_of, random_features, random_layer

PRIOR = 0.5


def predictive_of(layer, structure, link, **settings):
    posterior = replace(posterior_of(layer, random_features(23), structure), prior=PRIOR)
    return Predictive(posterior, link, draws=fixed_draws(len(layer.weight)), **settings)


def answer(predictive, layer, features):
    return predictive.probabilities(features, layer.logits(features), predictive.variance(features))


def dense_covariance(layer, structure):
    """Of each logit's weights and bias in turn."""
    features, logits = random_features(23), len(layer.weight)
    inputs = np.column_stack([features, np.ones(23)])
    curvatures = [np.diag(p) - np.outer(p, p) for p in softmax(layer.logits(features))[:, -logits:]]
    hessian = sum(np.kron(c, np.outer(x, x)) for c, x in zip(curvatures, inputs, strict=True))
    if structure == "diag":
        hessian = np.diag(np.diag(hessian))
    if structure == "kron":
        moments = inputs.T @ inputs / 23
        moments[-1, :-1] = moments[:-1, -1] = 0
        hessian = np.kron(sum(curvatures), moments)
    return np.linalg.inv(hessian + PRIOR * np.eye(len(hessian)))


@pytest.mark.parametrize(("logits", "tolerance"), [(1, 0.003), (2, 0.01), (4, 0.015)])
@pytest.mark.parametrize("structure", ["full", "kron", "diag"])
def test_mc_is_the_mean_prediction_of_sampled_weights(structure, logits, tolerance):
    layer, new = random_layer(logits), 2 * random_features(6, seed=2)
    weights = np.random.default_rng(3).multivariate_normal(
        np.column_stack([layer.weight, layer.bias]).ravel(),
        dense_covariance(layer, structure),
        100_000,
    )
    sampled = weights.reshape(-1, logits, 6) @ np.column_stack([new, np.ones(6)]).T
    expected = softmax(sampled.mT).mean(axis=0)
    assert np.abs(expected - softmax(layer.logits(new))).max() > 3 * tolerance
    found = answer(predictive_of(layer, structure, "mc"), layer, new)
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize("logits", [1, 3, 100])
def test_the_fixed_draws_have_the_moments_of_a_standard_normal(logits):
    draws = fixed_draws(logits)
    np.testing.assert_allclose(draws.mean(axis=0), 0, atol=1e-12)
    np.testing.assert_allclose(draws.T @ draws / len(draws), np.eye(logits), atol=1e-9)


def test_more_classes_than_draws_keep_their_variance():
    np.testing.assert_allclose(fixed_draws(1000).var(axis=0), 1, atol=0.2)


@pytest.mark.parametrize("link", ["shared", "probit", "mc"])
@pytest.mark.parametrize("structure", ["full", "kron", "diag"])
def test_an_image_gets_the_same_answer_alone_and_in_a_batch(structure, link):
    layer, features = random_layer(4), random_features(9, seed=2).astype(np.float32)
    exact = predictive_of(layer, structure, link)
    served = in_float32(replace(exact, posterior=in_float32(exact.posterior)))
    alone = np.concatenate([answer(served, layer, row[None]) for row in features])
    np.testing.assert_allclose(alone, answer(served, layer, features), atol=1e-6)


@pytest.mark.parametrize("link", ["shared", "probit"])
def test_one_logit_follows_equation_4(link):
    layer, new = random_layer(1), 3 * random_features(6, seed=2)
    inputs = np.column_stack([new, np.ones(6)])
    variance = np.einsum("ni,ij,nj->n", inputs, dense_covariance(layer, "full"), inputs)
    expected = expit(layer.logits(new)[:, 0] / np.sqrt(1 + np.pi / 8 * variance))
    found = answer(predictive_of(layer, "full", link), layer, new)
    np.testing.assert_allclose(found[:, 1], expected, rtol=1e-9)


def test_the_shared_link_keeps_the_whole_ranking():
    layer, new = random_layer(7), 5 * random_features(200, seed=2)
    found = answer(predictive_of(layer, "kron", "shared", temperature=0.6), layer, new)
    np.testing.assert_array_equal(found.argsort(axis=1), layer.logits(new).argsort(axis=1))
