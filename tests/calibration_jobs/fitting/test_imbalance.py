"""Rare classes: offsets, rates and coverage by class, and the advice about them."""

import numpy as np
import pytest
import torch

from laplace_serve.calibration_jobs import fit
from laplace_serve.calibration_jobs.base.metrics import Outcomes
from laplace_serve.calibration_jobs.base.rows import Rows
from laplace_serve.calibration_jobs.fitting.report import (
    training_image_warnings,
    validation_warnings,
)
from laplace_serve.models import Predictor
from laplace_serve.models.head.laplace import softmax
from support.layers import World

SKEWED = {
    "one logit": {"classes": 2, "shares": [0.98, 0.02], "one_logit": True},
    "two logits": {"classes": 2, "shares": [0.98, 0.02]},
    "four classes": {"classes": 4, "shares": [0.8, 0.15, 0.03, 0.02]},
}


class VariedRareClass(World):
    """The rare class lies apart, and its earlier stages spread four times as widely."""

    def __init__(self):
        super().__init__(spread=1.5, **SKEWED["one logit"])

    def draw(self, count):
        activations, labels = super().draw(count)
        activations.stages[labels == 1] *= 4
        activations.features[labels == 1] += self.rng.normal(size=(labels.sum(), 12))
        return activations, labels


def advice(world, **options):
    result = world.fit(val_count=3000, **options)
    names = list("abcd"[: world.layer.class_count])
    return " ".join(validation_warnings(result, names))


def by_class(values, classes):
    return np.bincount(classes, values) / np.bincount(classes)


def covered(scores, truth):
    return scores.in_set[np.arange(len(truth)), truth]


@pytest.mark.parametrize("skew", SKEWED.values(), ids=SKEWED)
def test_offsets_mend_a_class_weighted_network_and_leave_its_labels(skew):
    # A World's layer assumes equal shares, as training with class weights does.
    world = World(sharpness=2, spread=0.5, **skew)
    test, truth = world.draw(20_000)
    plain, shifted = (
        world.fit(val_count=3000, class_offsets=on).head.score(test) for on in (False, True)
    )
    np.testing.assert_array_equal(shifted.class_index, plain.class_index)
    halved = plain.logits / 2
    logits = np.hstack([0 * halved, halved]) if halved.shape[1] == 1 else halved
    before, after, best = (
        Outcomes.of(probabilities, plain.class_index, truth)
        for probabilities in (
            plain.probabilities,
            shifted.probabilities,
            softmax(logits + np.log(skew["shares"])),
        )
    )
    assert after.nll() < 1.04 * best.nll() < 0.8 * before.nll()
    rare = plain.class_index == skew["classes"] - 1
    assert abs(after.confidence[rare].mean() - after.correct[rare].mean()) < 0.04
    assert before.confidence[rare].mean() - before.correct[rare].mean() > 0.3


@pytest.mark.parametrize("skew", SKEWED.values(), ids=SKEWED)
def test_offsets_are_suggested_only_where_they_help(skew):
    world = World(spread=0.5, **skew)
    assert "--class-offsets" in advice(world)
    assert "--class-offsets" not in advice(world, class_offsets=True)
    shares = np.log(skew["shares"])
    world.layer.bias[:] += shares[1] - shares[0] if len(world.layer.bias) == 1 else shares
    assert "--class-offsets" not in advice(world)
    assert "--class-offsets" not in advice(World(spread=0.5, **skew | {"shares": None}))


def test_a_class_that_is_flagged_too_often_is_named_and_per_class_mends_it():
    world = VariedRareClass()
    assert "false-flag rate: 'b' (" in advice(world)
    assert "false-flag rate" not in advice(world, per_class=True)
    assert "false-flag rate" not in advice(World())
    test, truth = world.draw(50_000)
    pooled, apart = (
        by_class(world.fit(3000, 20_000, per_class=on).head.score(test).ood_p_value <= 0.05, truth)
        for on in (False, True)
    )
    assert pooled[1] > 0.3
    np.testing.assert_allclose(apart, 0.05, atol=0.03)


def test_per_class_sets_cover_a_rare_class_that_the_network_neglects():
    world = World(spread=0.4, **SKEWED["one logit"])
    world.layer.bias[:] += np.log(0.02 / 0.98)
    test, truth = world.draw(50_000)
    pooled, apart = (
        by_class(covered(world.fit(val_count=20_000, per_class=on).head.score(test), truth), truth)
        for on in (False, True)
    )
    assert pooled[1] < 0.5
    assert apart[0] > 0.9
    assert apart[1] == pytest.approx(0.9, abs=0.04)


def test_classes_that_are_too_small_share_their_reference():
    world = World(classes=6, spread=2, shares=[0.5, 0.468, 0.008, 0.008, 0.008, 0.008])
    reference = world.fit(per_class=True).head.flag.reference
    assert len(set(reference.class_groups[2:])) == 1
    assert len(set(reference.class_groups)) == 3
    assert reference.smallest_rate <= 0.05


def test_few_errors_on_a_skewed_set_are_not_taken_for_training_images():
    world = World(spread=0.6, **SKEWED["one logit"])
    world.layer.bias[:] += np.log(0.02 / 0.98)
    result, (fitted, labels) = world.fit(), world.draw(1000)
    assert result.after.correct.mean() > 0.98
    rows = Rows.of(fitted), labels, Rows.of(world.draw(1000)[0])
    assert not list(training_image_warnings(result, *rows))


@pytest.fixture(scope="module")
def eights(real_data, tmp_path_factory):
    """MNIST at 98:2, eights against the rest, and a class-weighted network with one logit."""
    folder, mnist = tmp_path_factory.mktemp("eights"), np.load(real_data / "small/mnist-train.npz")
    images, rare = mnist["images"].reshape(-1, 1, 28, 28), mnist["labels"] == 8
    rng = np.random.default_rng(0)
    kept = rng.permutation(np.r_[np.flatnonzero(~rare)[:49_000], np.flatnonzero(rare)[:1000]])
    train, val, test = np.split(kept, [5000, 13_000])
    pixels = images / np.float32(255)

    torch.manual_seed(0)
    layers = [torch.nn.Linear(784, 32), torch.nn.ReLU(), torch.nn.Linear(32, 1)]
    network = torch.nn.Sequential(torch.nn.Flatten(), *layers)
    loss = torch.nn.BCEWithLogitsLoss(pos_weight=torch.tensor(49.0))
    optimiser = torch.optim.Adam(network.parameters(), 2e-3)
    for rows in rng.choice(train, (100, 256)):
        optimiser.zero_grad()
        loss(network(torch.tensor(pixels[rows]))[:, 0], torch.tensor(rare[rows]).float()).backward()
        optimiser.step()
    torch.onnx.export(network, (torch.zeros(1, 1, 28, 28),), folder / "eights.onnx", dynamo=False)
    for name, rows in {"data": train, "val": val}.items():
        labels = rare[rows].astype(int)
        np.savez(folder / name, images=images[rows, 0], labels=labels, classes=["other", "eight"])
    files = {"data": folder / "data.npz", "val": folder / "val.npz", "mean": 0, "std": 1}
    own = network(torch.tensor(pixels[test]))[:, 0] > 0
    return files | {"model": folder / "eights.onnx"}, pixels[test], rare[test].astype(int), own


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_real_98_to_2_model_is_advised_and_mended(eights, tmp_path):
    arguments, pixels, truth, own = eights
    warnings = " ".join(fit(**arguments, out=tmp_path / "plain").validation.warnings)
    assert "--class-offsets" in warnings
    assert "training images" not in warnings
    fit(**arguments, out=tmp_path / "mended", class_offsets=True, per_class=True)
    plain, mended = (Predictor.load(tmp_path / name).score(pixels) for name in ("plain", "mended"))
    np.testing.assert_array_equal(mended.class_index, own)

    called = mended.class_index == 1
    precision = truth[called].mean()
    assert plain.probabilities[called, 1].mean() > precision + 0.3
    assert mended.probabilities[called, 1].mean() == pytest.approx(precision, abs=0.05)
    flagged = mended.ood_p_value <= 0.05
    np.testing.assert_allclose(by_class(flagged, mended.class_index), 0.05, atol=0.025)
    assert by_class(flagged, truth).max() < 0.15
    assert by_class(covered(mended, truth), truth).min() > 0.86
