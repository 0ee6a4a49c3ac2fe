"""Section 2 of Kristiadi et al. on small random ReLU networks, with our posteriors and links."""

from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit

from laplace_serve.calibration_jobs.fitting.tuning import Tuner
from laplace_serve.models.base.backbone import LastLayer
from laplace_serve.models.head.laplace import (
    Posterior,
    Predictive,
    fixed_draws,
    margin_of,
    softmax,
    with_constant,
)
from support.layers import posterior_of, random_layer

INPUTS, WIDTH = 3, 5
SCALES = 10.0 ** np.arange(-2, 9)
KINDS = [(name, "exact") for name in ("full", "kron", "diag", "isotropic", "feature-covariance")]
KINDS.append(("kron", "factored"))


@dataclass
class Network:
    hidden: list[LastLayer]
    layer: LastLayer
    inputs: np.ndarray
    posterior: Posterior = None

    def features(self, scale=1.0):
        values = scale * self.inputs
        for layer in self.hidden:
            values = layer.logits(values).clip(min=0)
        return values

    @property
    def mean(self):
        weights = margin_of(self.layer.weight)
        bias = self.layer.bias
        return weights if bias is None else np.append(weights, margin_of(bias))

    def design(self, features):
        return with_constant(features, self.layer.bias is not None)

    def probabilities(self, features, predictive=None):
        predictive = predictive or Predictive(self.posterior)
        logits = self.layer.logits(features)
        return predictive.probabilities(features, logits, predictive.variance(features))

    def z(self, features, predictive=None):
        logs = np.log(self.probabilities(features, predictive).clip(min=1e-300))
        return logs[:, 1] - logs[:, 0]

    def under(self, prior):
        return Predictive(replace(self.posterior, prior=prior))


@st.composite
def networks(draw, depths=(1, 2, 3), logits=(1, 2), kinds=KINDS):
    rng = np.random.default_rng(draw(st.integers(0, 10_000)))
    depth = draw(st.sampled_from(depths))
    sizes = [INPUTS, *[7] * (depth - 1), WIDTH] if depth else [WIDTH]
    hidden = [
        LastLayer(rng.normal(size=(out, into)) / into**0.5, rng.normal(0.3, 0.3, out))
        for into, out in pairwise(sizes)
    ]
    layer = random_layer(draw(st.sampled_from(logits)), WIDTH, draw(st.booleans()), rng)
    network = Network(hidden, layer, rng.normal(size=(40, sizes[0])))
    posterior = posterior_of(layer, network.features(), *draw(st.sampled_from(kinds)))
    network.posterior = replace(posterior, prior=10 ** draw(st.floats(-2, 2)))
    return network


def assert_at_most(values, bounds):
    assert np.all(values <= bounds * (1 + 1e-6) + 1e-9)


def assert_bounded_near_and_far(network):
    """Equations 5 to 8."""
    covariance, mean = network.posterior.margin_covariance(), network.mean
    least = np.pi / 8 * np.linalg.eigvalsh(covariance)[0]
    for scale in SCALES:
        features = network.features(scale)
        design, z = network.design(features), np.abs(network.z(features))
        assert_at_most(z, np.abs(design @ mean) / np.sqrt(1 + least * (design**2).sum(axis=1)))
        assert_at_most(z, np.linalg.norm(mean) / least**0.5)


@given(networks(), st.sampled_from(["shared", "mc"]))
def test_the_decision_boundary_stays_where_it_was(network, link):
    """Proposition 2.2."""
    draws = fixed_draws(len(network.layer.weight))
    predictive = Predictive(network.posterior, link, draws=draws)
    features = network.features()
    margins, weights = network.design(features) @ network.mean, network.mean[:WIDTH]
    on_boundary = features - np.outer(margins, weights) / (weights @ weights)
    np.testing.assert_allclose(network.probabilities(on_boundary, predictive), 0.5, atol=1e-9)
    clear = np.abs(margins) > 1e-6
    assert np.all(network.z(features, predictive)[clear] * margins[clear] > 0)


@given(networks(depths=[0]))
def test_a_linear_classifier_has_bounded_confidence(network):
    """Proposition 2.3."""
    assert_bounded_near_and_far(network)


@given(networks())
def test_a_relu_network_has_bounded_confidence_where_its_point_estimate_has_none(network):
    """Theorem 2.4, beside Theorem 2.1."""
    assert_bounded_near_and_far(network)
    far = network.features(1e9)
    growing = far.max(axis=1) > 1e6
    assert np.all(softmax(network.layer.logits(far))[growing].max(axis=1) > 1 - 1e-9)


@given(networks(), st.floats(0.51, 0.99))
def test_a_covariance_exists_for_any_wanted_bound(network, cap):
    """Corollary 2.5."""
    start = Predictive(network.posterior)
    tuner = Tuner(network.layer, start, network.features(), np.arange(40) % 2)
    capped = tuner.cap_confidence(start, cap, retune=False)
    for scale in SCALES:
        assert network.probabilities(network.features(scale), capped).max() <= cap


@given(networks(logits=[1], kinds=KINDS[:1]))
def test_the_covariance_grows_with_the_prior_variance_up_to_the_inverse_hessian(network):
    """Proposition 2.6."""
    design = network.design(network.features())
    plain = expit(design @ network.mean)
    curvatures = np.linalg.eigvalsh((design.T * plain * (1 - plain)) @ design)[::-1]
    priors = 10.0 ** np.arange(9, -7, -1)
    spectra = np.array(
        [np.linalg.eigvalsh(network.under(p).posterior.margin_covariance()) for p in priors]
    )
    assert_at_most(spectra[:-1], spectra[1:])
    assert_at_most(spectra[0], 1e-9)
    # Dead units leave the Hessian singular, so compare the inverses.
    np.testing.assert_allclose(1 / spectra[-1], curvatures, rtol=1e-5, atol=2e-6)


@given(networks(), st.sampled_from([1.0, 10.0]))
def test_confidence_falls_from_the_point_estimate_as_the_prior_widens(network, scale):
    """Corollary 2.7, which holds for |z|: a negative z rises."""
    features = network.features(scale)
    design = network.design(features)
    priors = [1e16, *10.0 ** np.arange(6, -7, -1)]
    z = np.array([network.z(features, network.under(prior)) for prior in priors])
    np.testing.assert_allclose(z[0], design @ network.mean, rtol=1e-6, atol=1e-9)
    assert_at_most(np.abs(z[1:]), np.abs(z[:-1]))
    steepest = network.under(priors[-1]).posterior.precision_eigenvalues().max()
    spread = np.pi / 8 / steepest * (design**2).sum(axis=1)
    assert_at_most(np.abs(z[-1]), np.abs(z[0]) / np.sqrt(1 + spread))
