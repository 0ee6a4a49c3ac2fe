import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from laplace_serve.calibration_jobs import score
from laplace_serve.models import Predictor
from laplace_serve.models.base.errors import BundleError, DeviceError
from laplace_serve.models.bundle.bundle import read_bundle, write_bundle
from laplace_serve.models.bundle.load_check import expand
from laplace_serve.models.engines.factory import open_for_gpu
from laplace_serve.models.engines.onnx_cuda import BoundOnnxRunner
from support.toy import fit_toy, toy_images

EARLY_BUNDLE = Path(__file__).parents[2] / "fixtures/bundles-1/default"


def with_weights(source, folder, **changes):
    """A bundle with sound hashes, whose network is not the one that was fitted."""
    bundle = read_bundle(source)
    model = onnx.load_from_string(bundle.backbone.onnx)
    for tensor in model.graph.initializer:
        if change := changes.pop(tensor.name, None):
            changed = change(numpy_helper.to_array(tensor)).astype(np.float32)
            tensor.CopyFrom(numpy_helper.from_array(changed, tensor.name))
    assert not changes
    backbone = replace(bundle.backbone, onnx=model.SerializeToString())
    write_bundle(replace(bundle, backbone=backbone), folder)
    return folder


def test_the_rule_that_expands_stored_patterns_never_changes():
    patterns = np.array([[[[0, 10], [100, 255]]]], np.uint8)
    expected = [[0, 10, 30, 40], [100, 255, 130, 285], [300, 310, 765, 775]]
    assert (expand(patterns, 3, 4)[0, 0] * 1024).tolist() == expected


def test_probes_do_not_depend_on_the_data(tiny_bundle, tmp_path):
    other = read_bundle(fit_toy(tmp_path, val_count=60)).reference_inputs
    assert np.array_equal(other.patterns, read_bundle(tiny_bundle).reference_inputs.patterns)
    assert other.patterns.nbytes < 4096


@pytest.mark.parametrize(
    "change",
    [lambda w: w[::-1], lambda w: w[:, ::-1], lambda w: w * 1.02, lambda w: w * np.nan],
    ids=["filters swapped", "colours swapped", "2% larger", "NaN"],
)
def test_wrong_weights_are_refused(tiny_bundle, tmp_path, change):
    with pytest.raises(DeviceError, match=r"onnxruntime on cpu in float32.*probes.*Fit again"):
        Predictor.load(with_weights(tiny_bundle, tmp_path / "b", first=change), device="cpu")


def test_rounding_that_does_not_matter_is_let_through(tiny_bundle, tmp_path):
    rounded = with_weights(tiny_bundle, tmp_path / "b", first=lambda w: w.astype(np.float16))
    images = toy_images(50)[0]
    answers = (
        Predictor.load(b, device="cpu").predict_batch(images) for b in (tiny_bundle, rounded)
    )
    for exact, near in zip(*answers, strict=True):
        assert near["confidence"] == pytest.approx(exact["confidence"], abs=0.01)


def test_half_precision_is_refused_only_where_it_does_harm(tiny_bundle, tmp_path):
    # The features are the same, but float16 holds neither layer's weights.
    changes = {"first": lambda w: w * 2.0**24, "second": lambda w: w / 2.0**24}
    bundle = read_bundle(with_weights(tiny_bundle, tmp_path / "b", **changes))
    scale = np.append(np.full(8, 2.0**24), 1).astype(np.float32)
    reference_inputs = replace(
        bundle.reference_inputs, stages=bundle.reference_inputs.stages * scale
    )
    write_bundle(replace(bundle, reference_inputs=reference_inputs), tmp_path / "b")
    Predictor.load(tmp_path / "b", device="cpu")
    with pytest.raises(DeviceError, match=r"probes.*Use --precision float32"):
        Predictor.load(tmp_path / "b", device="cpu", precision="float16")


def test_scores_in_half_precision_are_close_and_not_the_same(tiny_bundle, tmp_path):
    np.savez(tmp_path / "data.npz", images=toy_images(50)[0])

    def answers(bundle, precision):
        out = tmp_path / f"{precision}.jsonl"
        score(bundle, tmp_path / "data.npz", out=out, device="cpu", precision=precision)
        rows = map(json.loads, out.read_text().splitlines())
        return np.array([(row["confidence"], row["class_index"]) for row in rows]).T

    def changes(bundle):
        return np.abs(answers(bundle, "float16") - answers(bundle, "float32"))

    assert 0 < changes(fit_toy(tmp_path, shift_aware=False))[0].max() < 0.01
    # Where a tie falls the other way, moderation measures the distance to another class.
    confidence, label = changes(tiny_bundle)
    assert np.count_nonzero(label) <= 1
    assert 0 < confidence[label == 0].max() < 0.01


def test_a_bundle_without_probes_runs_in_float32_alone():
    assert read_bundle(EARLY_BUNDLE).reference_inputs is None
    Predictor.load(EARLY_BUNDLE, device="cpu")
    with pytest.raises(DeviceError, match=r"no probes.*Fit it again"):
        Predictor.load(EARLY_BUNDLE, device="cpu", precision="float16")


def test_probes_of_the_wrong_shape_are_damage(tiny_bundle, tmp_path):
    bundle = read_bundle(tiny_bundle)
    reference_inputs = replace(
        bundle.reference_inputs, features=bundle.reference_inputs.features[:1]
    )
    write_bundle(replace(bundle, reference_inputs=reference_inputs), tmp_path / "b")
    with pytest.raises(BundleError, match="probes are incomplete"):
        read_bundle(tmp_path / "b")


@pytest.mark.parametrize("size", [1, 8, 16, 32, 64])
def test_a_fault_at_any_one_batch_size_is_found(tiny_bundle, monkeypatch, size):
    run = BoundOnnxRunner.run

    def faulty(runner, pixels):
        activations = run(runner, pixels)
        activations.features[-1] *= 1.1 if len(pixels[0]) == size else 1
        return activations

    bundle = read_bundle(tiny_bundle)
    engine = open_for_gpu(
        bundle.backbone, engine="onnxruntime", device="cpu", threads=1, precision="float32"
    )
    predictor = Predictor(bundle, engine, tiny_bundle)
    predictor.warm_up()
    monkeypatch.setattr(BoundOnnxRunner, "run", faulty)
    with pytest.raises(DeviceError, match="probes differ"):
        predictor.warm_up()
