"""The solver and the updated posterior, against dense float64."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import block_diag
from scipy.special import softmax

from laplace_serve.calibration_jobs.updating.teaching import Examples, Strength, Teacher, solve
from laplace_serve.models.base.backbone import Activations, LastLayer
from laplace_serve.models.head.flag import Signals
from laplace_serve.models.head.laplace import class_logits
from laplace_serve.models.head.sums import curvature_sum
from laplace_serve.models.head.update import Model


def newton(inputs, logits, labels, precision):
    """The minimum of cross-entropy + ½ Σ_c w_cᵀ precision w_c, as (classes, inputs)."""
    classes, targets = logits.shape[1], np.eye(logits.shape[1])[labels]
    weights = np.zeros((classes, inputs.shape[1]))
    for _ in range(100):
        p = softmax(logits + inputs @ weights.T, axis=1)
        slope = (p - targets).T @ inputs + weights @ precision
        spreads = p[:, :, None] * (np.eye(classes) - p[:, None, :])
        hessian = np.einsum("nab,ni,nj->aibj", spreads, inputs, inputs).reshape(weights.size, -1)
        hessian += np.kron(np.eye(classes), precision)
        weights -= 0.3 * np.linalg.solve(hessian, slope.ravel()).reshape(weights.shape)
    assert np.abs(slope).max() < 1e-8
    return weights


@given(st.integers(1, 30), st.integers(1, 12), st.integers(2, 4), st.sampled_from([0.1, 1, 4]))
def test_the_solver_finds_the_dense_minimum(count, width, classes, scale):
    rng = np.random.default_rng(count)
    inputs, logits = scale * rng.normal(size=(count, width)), rng.normal(size=(count, classes))
    inputs[-1], labels = inputs[0], rng.integers(classes, size=count)
    expected = newton(inputs, logits, labels, np.eye(width))
    np.testing.assert_allclose(solve(inputs, logits, labels).T, expected, atol=0.02)


def teacher_of(structure, logits, added=0, has_bias=True):
    rng, classes = np.random.default_rng(0), max(logits, 2) + added
    layer = LastLayer(rng.normal(size=(logits, 5)), rng.normal(size=logits) if has_bias else None)
    seen = rng.gamma(1, size=(80, 5))
    p = softmax(class_logits(layer.logits(seen)), axis=1)
    curvature = curvature_sum(structure, "exact", layer)
    curvature.add(seen, p[:, -logits:])
    fit = Model(layer, curvature.posterior(), Signals(layer, seen.mean(axis=0), None, None))
    features, stages = rng.gamma(1, size=(40, 5)), rng.normal(3, 1, (40, 4))
    examples = Examples(features, stages, rng.integers(classes, size=40), np.arange(40) % 5)
    # The Hessian's blocks for each class, averaged over the directions that have any curvature.
    spreads = (1 - np.square(p).sum(axis=1)) / (p.shape[1] - 1)
    exact = (seen.T * spreads) @ seen
    rows = {"full": exact, "diag": np.diag(np.diag(exact)), "isotropic": 0 * exact}
    rows["kron"] = spreads.sum() * seen.T @ seen / len(seen)
    return Teacher(fit, 2.0, examples, 40, classes), rows[structure]


@pytest.mark.parametrize("structure", ["kron", "full", "diag", "isotropic"])
@pytest.mark.parametrize(("logits", "added"), [(1, 0), (1, 1), (2, 0), (3, 2)])
def test_the_update_is_the_map_under_the_fits_curvature(structure, logits, added):
    teacher, curvature = teacher_of(structure, logits, added)
    examples, fit, weight, ridge = teacher.examples, teacher.fit, 0.5, 0.03
    layer = teacher.update(Strength(weight, ridge), np.ones(40, bool)).applied_to(fit).layer
    inputs = layer.inputs(examples.activations)

    size, trace = np.square(examples.features).sum(axis=1).mean(), np.trace(curvature)
    precision = weight * block_diag(curvature, trace / 3 * np.eye(3), trace / size)
    precision += ridge * np.diag([size] * 8 + [10])
    start = class_logits(fit.layer.logits(examples.features)) / 2
    start = np.hstack([start, np.repeat(start.mean(axis=1, keepdims=True), added, axis=1)])
    ones = np.column_stack([inputs, np.ones(40)])
    expected = start + ones @ newton(ones, start, examples.labels, precision).T
    given = class_logits(layer.logits(inputs)) / 2
    np.testing.assert_allclose(softmax(given, axis=1), softmax(expected, axis=1), atol=3e-3)
    assert len(layer.weight) == (1 if (logits, added) == (1, 0) else teacher.class_count)


@pytest.mark.parametrize("structure", ["kron", "full", "diag"])
@pytest.mark.parametrize("has_bias", [True, False])
def test_the_variance_takes_in_the_labels_and_the_stages(structure, has_bias):
    teacher, _ = teacher_of(structure, 1, has_bias=has_bias)
    few, many = (
        teacher.update(Strength(1, 0.3), np.arange(40) < count).applied_to(teacher.fit)
        for count in (5, 40)
    )
    features, stages = teacher.examples.activations
    inputs = many.layer.inputs(Activations(features, stages))
    variance = many.posterior.shared_variance(inputs)
    assert (variance < few.posterior.shared_variance(inputs)).all()
    far = many.layer.inputs(Activations(features, 1000 * stages))
    assert (many.posterior.shared_variance(far) > 1000 * variance).all()

    posterior = replace(many.posterior, prior=0.5)
    dense = np.column_stack([inputs, np.ones(40)]) if has_bias else inputs
    expected = np.einsum("ni,ij,nj->n", dense, posterior.margin_covariance(), dense)
    np.testing.assert_allclose(posterior.shared_variance(inputs), expected, rtol=1e-4)
