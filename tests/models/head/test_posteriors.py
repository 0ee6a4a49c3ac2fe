"""Each structure against dense float64 matrices, with Hessians from autograd."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from laplace_serve.models.base.backbone import LastLayer, in_float32
from laplace_serve.models.base.errors import SettingsError
from laplace_serve.models.head.sums import choose_structure
from support.layers import posterior_of, random_features, random_layer

PRIOR = 0.37
KINDS = ["full", "kron", "factored", "diag", "isotropic", "feature-covariance"]


def loss_of_logits(logits):
    # The curvature does not depend on the labels, so any will do.
    if logits.shape[1] == 1:
        return torch.nn.functional.softplus(logits).sum()
    labels = torch.zeros(len(logits), dtype=torch.long)
    return torch.nn.functional.cross_entropy(logits, labels, reduction="sum")


def jacobians(layer, features):
    """Of the logits, by the weights in row order and then the bias."""
    eye = np.eye(len(layer.weight))
    parts = [[np.kron(eye, row), *([] if layer.bias is None else [eye])] for row in features]
    return np.stack([np.hstack(part) for part in parts])


def dense_precision(kind, layer, features):
    (logits, width), count = layer.weight.shape, len(features)
    theta = torch.tensor(np.append(layer.weight, [] if layer.bias is None else layer.bias))
    design = torch.tensor(jacobians(layer, features))
    hessian = torch.autograd.functional.hessian(lambda t: loss_of_logits(design @ t), theta).numpy()
    if kind in ("full", "diag", "isotropic"):
        kept = {"full": 1, "diag": np.eye(len(theta)), "isotropic": 0}[kind]
        return hessian * kept + PRIOR * np.eye(len(theta))
    classes = torch.autograd.functional.hessian(
        lambda shift: loss_of_logits(design @ theta + shift), torch.zeros(logits, dtype=float)
    ).numpy()
    if kind == "feature-covariance":
        classes = count * np.eye(logits)
    inputs = features.T @ features / count
    weights = np.kron(classes, inputs) + PRIOR * np.eye(logits * width)
    if kind == "factored":
        weights = np.kron(
            classes / count**0.5 + PRIOR**0.5 * np.eye(logits),
            inputs * count**0.5 + PRIOR**0.5 * np.eye(width),
        )
    if layer.bias is None:
        return weights
    return torch.block_diag(*map(torch.tensor, [weights, classes + PRIOR * np.eye(logits)])).numpy()


def fitted(kind, layer, features, **options):
    structure, damping = ("kron", "factored") if kind == "factored" else (kind, "exact")
    return replace(posterior_of(layer, features, structure, damping, **options), prior=PRIOR)


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("logits", [1, 2, 3])
@pytest.mark.parametrize("kind", KINDS)
def test_moments_equal_those_of_the_dense_gaussian(kind, logits, bias):
    layer, features, new = (
        random_layer(logits, bias=bias),
        random_features(23),
        random_features(7, seed=2),
    )
    posterior = fitted(kind, layer, features)
    precision = dense_precision(kind, layer, features)
    jacobian = jacobians(layer, new)
    covariances = jacobian @ np.linalg.inv(precision) @ jacobian.mT
    variances = np.diagonal(covariances, axis1=1, axis2=2)
    differences = variances[:, :, None] + variances[:, None, :] - 2 * covariances
    pairs = variances[:, 0] if logits == 1 else differences.sum((1, 2)) / (logits * (logits - 1))

    np.testing.assert_allclose(posterior.logit_variances(new), variances, rtol=1e-9)
    np.testing.assert_allclose(posterior.shared_variance(new), pairs, rtol=1e-9)
    np.testing.assert_allclose(
        np.sort(posterior.precision_eigenvalues()), np.linalg.eigvalsh(precision), rtol=1e-9
    )
    roots = posterior.logit_draws(new, np.eye(logits))
    np.testing.assert_allclose(roots.mT @ roots, covariances, atol=1e-9)
    if logits <= 2:
        inputs = np.column_stack([new, np.ones(len(new))]) if bias else new
        margins = np.einsum("ni,ij,nj->n", inputs, posterior.margin_covariance(), inputs)
        np.testing.assert_allclose(margins, pairs, rtol=1e-9)


@given(kind=st.sampled_from(KINDS), batch=st.integers(1, 40), seed=st.integers(0, 99))
def test_batch_size_and_order_do_not_matter(kind, batch, seed):
    layer, features = random_layer(3), random_features(40)
    shuffled = np.random.default_rng(seed).permutation(features)
    np.testing.assert_allclose(
        fitted(kind, layer, shuffled, batch=batch).shared_variance(features),
        fitted(kind, layer, features).shared_variance(features),
        rtol=1e-9,
    )


@pytest.mark.parametrize("structure", ["full", "kron"])
def test_float32_keeps_the_variance_under_a_tiny_prior(structure):
    layer, features = random_layer(4), random_features(5000)
    exact = replace(posterior_of(layer, features, structure), prior=1e-4)
    served = in_float32(exact).shared_variance(features.astype(np.float32))
    assert served.dtype == np.float32
    np.testing.assert_allclose(served, exact.shared_variance(features), rtol=1e-4)


def sized(logits, width):
    return LastLayer(np.zeros((logits, width)), np.zeros(logits))


def test_auto_takes_full_only_for_small_binary_layers():
    assert choose_structure(None, "exact", sized(2, 512)) == "full"
    assert choose_structure(None, "exact", sized(1, 2048)) == "full"
    assert choose_structure(None, "exact", sized(2, 2048)) == "kron"
    assert choose_structure(None, "exact", sized(10, 64)) == "kron"
    assert choose_structure(None, "factored", sized(1, 64)) == "kron"


def test_full_refuses_a_size_that_cannot_fit_and_names_kron():
    with pytest.raises(SettingsError, match=r"513,000 weights.*--structure kron"):
        choose_structure("full", "exact", sized(1000, 512))
