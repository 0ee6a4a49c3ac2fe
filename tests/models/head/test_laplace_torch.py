"""Agreement with the real laplace-torch, in float64."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.optimize import minimize_scalar
from torch.utils.data import DataLoader, TensorDataset

from laplace_serve.calibration_jobs.fitting.tuning import Tuner, log_marginal_likelihood
from laplace_serve.models.base.backbone import LastLayer
from laplace_serve.models.head.laplace import Predictive, softmax
from support.layers import posterior_of

# Its dependencies use deprecated parts of torch.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*torch.jit.script")


class Pair:
    """One ReLU network, with its last layer's posterior from each library."""

    def __init__(self, structure, classes, bias):
        from laplace import Laplace

        torch.manual_seed(0)
        body = torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.ReLU()).double()
        last = torch.nn.Linear(6, classes, bias=bias).double()
        inputs, self.new = 3 * torch.randn(50, 4).double(), 9 * torch.randn(8, 4).double()
        labels = torch.randint(classes, (50,))
        self.theirs = Laplace(
            torch.nn.Sequential(body, last).eval(),
            "classification",
            subset_of_weights="last_layer",
            hessian_structure=structure,
        )
        self.theirs.fit(DataLoader(TensorDataset(inputs, labels), batch_size=25))
        self.layer = LastLayer(
            last.weight.detach().numpy(), last.bias.detach().numpy() if bias else None
        )
        self.features, self.new_features = (body(x).detach().numpy() for x in (inputs, self.new))
        self.labels = labels.numpy()
        self.ours = posterior_of(self.layer, self.features, structure)

    def their_evidence(self, prior):
        return self.theirs.log_marginal_likelihood(torch.tensor([prior], dtype=float)).item()


@pytest.fixture(
    scope="module",
    params=[
        (structure, classes, bias)
        for structure in ("full", "kron", "diag")
        for classes, bias in [(3, True), (3, False), (2, True)]
    ],
    ids=str,
)
def pair(request):
    # laplace-torch makes some of its own tensors in the default precision.
    torch.set_default_dtype(torch.float64)
    try:
        yield Pair(*request.param)
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("prior", [0.01, 1.0, 70.0])
def test_probit_probabilities_are_the_same(pair, prior):
    pair.theirs.prior_precision = torch.tensor([prior], dtype=float)
    theirs = pair.theirs(pair.new, pred_type="glm", link_approx="probit").detach().numpy()
    link, features = Predictive(replace(pair.ours, prior=prior), "probit"), pair.new_features
    ours = link.probabilities(features, pair.layer.logits(features), link.variance(features))
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-6)


@pytest.mark.parametrize("prior", [0.01, 1.0, 70.0])
def test_the_log_marginal_likelihood_is_the_same(pair, prior):
    plain = softmax(pair.layer.logits(pair.features))
    fit = np.log(plain[np.arange(len(plain)), pair.labels]).sum()
    ours = log_marginal_likelihood(replace(pair.ours, prior=prior), pair.layer, fit)
    assert ours == pytest.approx(pair.their_evidence(prior), rel=0, abs=1e-6)


def test_marglik_finds_the_peak_of_their_marginal_likelihood(pair):
    peak = minimize_scalar(lambda log: -pair.their_evidence(np.exp(log)), bounds=(-9, 9))
    tuner = Tuner(pair.layer, Predictive(pair.ours), pair.features, pair.labels)
    assert tuner.tune("marglik").posterior.prior == pytest.approx(np.exp(peak.x), rel=1e-4)
