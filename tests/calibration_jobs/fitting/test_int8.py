import logging
import re
from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from scipy.special import softmax

from laplace_serve.calibration_jobs import update
from laplace_serve.calibration_jobs.fitting.int8 import choose_cut
from laplace_serve.calibration_jobs.sources.graph.quantise import Quantiser, round_weights
from laplace_serve.models import LaplaceServeError, Predictor
from laplace_serve.models.base.backbone import Backbone
from laplace_serve.models.bundle.bundle import read_bundle, write_bundle
from laplace_serve.models.engines import open_engine
from laplace_serve.models.engines.int8 import Int8Network
from laplace_serve.service.inference.shadows import shares_network
from support.command import flags, run
from support.jobs import ended, numbered, results, submit
from support.server import running_server
from support.toy import fit_toy, png, toy_images, toy_logits, write_toy

IMAGES = toy_images(40, seed=5)[0]


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("int8")
    return folder / "bundle", run(
        "fit", *flags(write_toy(folder)), "--int8", "--out", folder / "bundle"
    )


@pytest.fixture(scope="module")
def bundle(fitted):
    return fitted[0]


def blends(count, class_count=3):
    """Two images over each other, so that many answers are close."""
    first, second = (toy_images(count, seed, class_count)[0] for seed in (1, 2))
    return first // 2 + second // 2


def labels(predictor, images):
    return np.array([result["class_index"] for result in predictor.predict_batch(list(images))])


def confidences(results):
    return pytest.approx([result["confidence"] for result in results], abs=1e-5)


def with_changed_int8(bundle, out, **changes):
    whole = read_bundle(bundle)
    network = replace(Int8Network.from_bytes(whole.backbone.int8), **changes)
    write_bundle(replace(whole, backbone=replace(whole.backbone, int8=network.to_bytes())), out)
    return out


def test_the_fit_says_what_int8_gains(fitted):
    said = fitted[1].stderr
    assert "of images run twice" in said
    assert "0 of 200 validation labels differ" in said
    speed = float(re.search(r"runs the network ([\d.]+) times", said)[1])
    assert ("int8 does not pay" in said) == (speed < 1.15) or speed == 1.15


def test_labels_are_the_float_networks_where_int8_alone_changes_some(bundle, tmp_path):
    images = blends(4000)
    wanted = toy_logits(images).argmax(axis=1)
    alone = with_changed_int8(bundle, tmp_path / "alone", cut=np.zeros(1, np.float32))
    assert (labels(Predictor.load(alone), images) != wanted).sum() > 8
    assert (labels(Predictor.load(bundle), images) != wanted).sum() <= 4


def test_images_that_drive_the_activations_far_up_keep_their_labels(bundle):
    rng = np.random.default_rng(0)
    noisy = (toy_images(1500)[0] + rng.normal(size=(1500, 16, 16, 3)) * 120).clip(0, 255)
    images = np.concatenate([noisy, 255 * rng.integers(2, size=(500, 16, 16, 3))]).astype(np.uint8)
    assert (labels(Predictor.load(bundle), images) != toy_logits(images).argmax(axis=1)).sum() <= 2


def test_close_means_close_to_the_decision_threshold(tmp_path):
    bundle = fit_toy(tmp_path, logit_count=1, int8=True, decision_threshold=0.9)
    images = blends(4000, class_count=2)
    wanted = softmax(np.pad(toy_logits(images, 1), [(0, 0), (1, 0)]), axis=1)[:, 1] > 0.9
    assert (labels(Predictor.load(bundle), images) != wanted).sum() <= 1


def test_some_images_run_twice_and_none_depends_on_another(bundle):
    whole = read_bundle(bundle)
    pixels = np.stack([whole.manifest.preprocessing.prepare(image) for image in blends(200)])
    engine = open_engine(whole.backbone, device="cpu")
    together = engine.run(pixels).features
    alone = np.concatenate([engine.run(image[None]).features for image in pixels])
    np.testing.assert_allclose(together, alone, atol=1e-6)
    exact = open_engine(Backbone(whole.backbone.onnx), device="cpu").run(pixels).features
    assert 0 < np.isclose(together, exact, atol=1e-6).all(axis=1).mean() < 0.5


def test_a_cpu_that_computes_int8_otherwise_runs_float(bundle, tiny_bundle, tmp_path, caplog):
    features = Int8Network.from_bytes(read_bundle(bundle).backbone.int8).probe_features
    other = with_changed_int8(bundle, tmp_path / "other", probe_features=features * 0.8)
    with caplog.at_level(logging.WARNING, "laplace_serve"):
        found = Predictor.load(other).predict_batch(list(IMAGES))
    assert "Running in float" in caplog.text
    wanted = Predictor.load(tiny_bundle).predict_batch(list(IMAGES))
    assert [each["map_confidence"] for each in found] == [each["map_confidence"] for each in wanted]


def test_update_and_like_keep_int8_and_only_equal_graphs_are_shared(bundle, tiny_bundle, tmp_path):
    update(bundle, toy_images(120, seed=8), out=tmp_path / "updated", source="gate")
    refit = fit_toy(tmp_path / "refit", like=bundle)
    first = Predictor.load(bundle)
    assert shares_network(first, Predictor.load(tmp_path / "updated"))
    assert shares_network(first, Predictor.load(refit))
    assert not shares_network(first, Predictor.load(tiny_bundle))


def test_requests_and_jobs_of_several_processes_get_the_same_answers(bundle):
    wanted = confidences(Predictor.load(bundle).predict_batch(list(IMAGES)))
    with running_server(bundle, "--processes", 2) as server:
        replies = [server.client.post("/v1/predict", content=png(image)) for image in IMAGES]
        job = submit(server, numbered(map(png, IMAGES)))
        ended(server, job)
        assert [reply.json()["confidence"] for reply in replies] == wanted
        assert [row["confidence"] for row in results(server, job)] == wanted


@pytest.mark.parametrize("options", [{"device": "cuda"}, {"engine": "torch"}])
def test_int8_is_fitted_where_it_runs(options, tmp_path):
    with pytest.raises(LaplaceServeError, match="--int8 is for ONNX Runtime on a CPU"):
        fit_toy(tmp_path, int8=True, **options)


def test_a_quantised_network_is_refused(bundle):
    graph = Int8Network.from_bytes(read_bundle(bundle).backbone.int8).graph.tobytes()
    with pytest.raises(LaplaceServeError, match="quantised already"):
        Quantiser(graph)


def test_rounding_errors_are_made_up_for_on_correlated_inputs():
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(2000, 20)) @ rng.normal(size=(20, 150))
    weights = rng.normal(0, 15, (8, 150)).clip(-64, 64)
    whole = round_weights(weights, np.cov(inputs.T))
    assert (whole == np.rint(whole)).all()
    assert np.abs(whole).max() <= 64
    error, plain = (np.std(inputs @ (each - weights).T) for each in (whole, np.rint(weights)))
    assert error < 0.7 * plain


def test_the_cut_leaves_few_changes_and_follows_the_errors():
    rng = np.random.default_rng(0)
    cut = choose_cut([(rng.exponential(2, 900), rng.laplace(0, 0.2, 900))])
    margins, errors = rng.exponential(2, 10**6), rng.laplace(0, 0.2, 10**6)
    assert 1e-5 < np.mean((margins >= cut) & (errors > margins)) < 1e-3


@pytest.mark.parametrize(
    ("batch", "opset", "attributes"),
    [
        ("n", 11, {"pads": [1] * 4}),
        (2, 17, {"group": 8, "auto_pad": "SAME_UPPER"}),
        ("n", 17, {"group": 2, "dilations": [2, 2], "pads": [2] * 4}),
    ],
)
def test_a_residual_block_of_any_convolution_is_close_to_float(batch, opset, attributes):
    rng = np.random.default_rng(0)
    shapes = {"stem": (8, 3, 2, 3), "inner": (8, 8 // attributes.get("group", 1), 3, 3)}
    weights = {name: rng.normal(0, 0.3, shape) for name, shape in shapes.items()}
    weights |= {"last": rng.normal(0, 0.3, (6, 8, 1, 1)), "bias": rng.normal(0, 1, 6)}
    weights["last"][0] = 0  # a dead channel
    nodes = [
        helper.make_node("Conv", ["pixels", "stem"], ["a"]),
        helper.make_node("MaxPool", ["a"], ["b"], kernel_shape=[2, 2]),
        helper.make_node("Conv", ["b", "inner"], ["c"], **attributes),
        helper.make_node("Add", ["b", "c"], ["d"]),
        helper.make_node("Relu", ["d"], ["e"]),
        helper.make_node("Conv", ["e", "last", "bias"], ["f"]),
        helper.make_node("GlobalAveragePool", ["f"], ["g"]),
        helper.make_node("Flatten", ["g"], ["features"]),
    ]
    graph = helper.make_graph(
        nodes,
        "block",
        [helper.make_tensor_value_info("pixels", TensorProto.FLOAT, [batch, 3, 12, 12])],
        [helper.make_tensor_value_info("features", TensorProto.FLOAT, [batch, 6])],
        [numpy_helper.from_array(each.astype(np.float32), name) for name, each in weights.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8)
    pixels = rng.uniform(-1, 1, (60, 3, 12, 12)).astype(np.float32)
    quantiser = Quantiser(model.SerializeToString())
    for image in pixels[:50]:
        quantiser.observe(image)
    graphs = model.SerializeToString(), quantiser.graph()
    onnx.checker.check_model(graphs[1])
    exact, found = (
        open_engine(Backbone(g), device="cpu").run(pixels[50:]).features for g in graphs
    )
    assert 0 < np.linalg.norm(found - exact) < 0.01 * np.linalg.norm(exact)
