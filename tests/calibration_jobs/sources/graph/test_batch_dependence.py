"""An image's answer never depends on the other images of its batch."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from laplace_serve.calibration_jobs import fit
from laplace_serve.calibration_jobs.sources.graph.split import split_model
from laplace_serve.models import Predictor
from laplace_serve.models.base.backbone import Backbone
from laplace_serve.models.base.errors import ModelError
from laplace_serve.models.bundle.bundle import read_bundle, write_bundle
from laplace_serve.models.bundle.load_check import ReferenceInputs
from laplace_serve.models.engines.factory import open_for_gpu
from laplace_serve.models.engines.onnx_runtime import OnnxRuntimeEngine
from support.toy import toy_images, toy_model, write_toy

SHAPE = (3, 8, 8)
DYNAMIC = "q, s, z = DynamicQuantizeLinear(image)  x = DequantizeLinear(q, s, z)"
# The same with no telling operator, and too fine for the check of the last layer to see.
SPELLED_OUT = """
    top = ReduceMax(image)  step = Div(top, levels)
    steps = Div(image, step)  whole = Round(steps)  x = Mul(whole, step)
"""
RESHAPE = "v = Reshape(pooled, target)  y = Gemm<transB=1>(v, w5x6, w5)"


@pytest.mark.parametrize(
    ("before", "batch", "target"),
    [
        (DYNAMIC, "n", [-1, 6]),
        (DYNAMIC, 1, [1, 6]),
        (DYNAMIC, 4, [4, 6]),
        (SPELLED_OUT, "n", [-1, 6]),
    ],
)
def test_a_graph_that_scales_by_its_batch_is_tied_to_one_image(
    before, batch, target, build, pixels, run_source, run_split, fixed_batch
):
    options = {"before": before, "levels": np.float32(4000)}
    model = build(RESHAPE, inputs=f"float[{batch},3,8,8] image", target=target, **options)
    split = split_model(model, SHAPE)
    assert fixed_batch(split) == 1
    assert "one image a call" in split.notes[0]
    pixels[0] *= 30
    alone = run_source(build(inputs="float[n,3,8,8] image", **options), pixels, batch=1)
    assert_allclose(run_split(split, pixels)[0], alone, rtol=1e-4, atol=1e-4)
    padded = open_for_gpu(
        Backbone(split.onnx), engine="onnxruntime", device="cpu", threads=1, precision="float32"
    )
    logits = split.last_layer.logits(padded.run(pixels).features)
    assert_allclose(logits, alone, rtol=1e-4, atol=1e-4)


def test_static_quantisation_keeps_its_batches(build, fixed_batch):
    before = "q = QuantizeLinear(image, step)  x = DequantizeLinear(q, step)"
    model = build(before=before, inputs="float[n,3,8,8] image", step=np.float32(0.01))
    split = split_model(model, SHAPE)
    assert (fixed_batch(split), split.notes) == (None, ())


def test_such_a_graph_that_takes_only_several_images_is_refused(build):
    head = "v = Concat<axis=1>(phi, token)  y = Gemm(v, w8x5)"
    token = np.ones((3, 2), np.float32)
    model = build(head, before=DYNAMIC, inputs="float[3,3,8,8] image", token=token)
    with pytest.raises(ModelError, match=r"only batches of 3.*batch size of 1"):
        split_model(model, SHAPE)


def test_new_and_earlier_bundles_answer_alike_alone_and_in_a_batch(tmp_path):
    arguments, model = write_toy(tmp_path), onnx.ModelProto()
    model.CopyFrom(toy_model())
    model.graph.node[0].input[0] = "rounded"
    model.graph.node.add(op_type="DynamicQuantizeLinear", input=["input"], output="qsz")
    model.graph.node.add(op_type="DequantizeLinear", input="qsz", output=["rounded"])
    onnx.save(model, arguments["model"])
    fit(**arguments, out=tmp_path / "new", shift_aware=False)

    # As release 0.1.0 wrote it: a free batch axis, and reference inputs run together.
    bundle = read_bundle(tmp_path / "new")
    graph = onnx.load_from_string(bundle.backbone.onnx)
    for value in (*graph.graph.input, *graph.graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = "n"
    free, rule = Backbone(graph.SerializeToString()), bundle.manifest.preprocessing
    batched = OnnxRuntimeEngine(free, device="cpu", threads=1)
    recorded = ReferenceInputs.record(batched, rule.shape, rule.normalise)
    write_bundle(replace(bundle, backbone=free, reference_inputs=recorded), tmp_path / "earlier")

    images = rule.network_input(toy_images(6)[0])
    alone = np.concatenate([batched.run(image[None]).features for image in images])
    assert not np.allclose(batched.run(images).features, alone, rtol=1e-4)
    for name in ("new", "earlier"):
        engine = Predictor.load(tmp_path / name, device="cpu", threads=1).engine
        assert_array_equal(engine.run(images).features, alone)
