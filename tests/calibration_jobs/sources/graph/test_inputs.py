import numpy as np
import pytest
from numpy.testing import assert_allclose
from onnx import helper

from laplace_serve.calibration_jobs.sources.graph.inputs import input_layout
from laplace_serve.calibration_jobs.sources.graph.split import split_model
from laplace_serve.models.base.errors import ModelError

SHAPE = (3, 8, 8)
FROM_NHWC = "x = Transpose<perm=[0,3,1,2]>(image)"


@pytest.mark.parametrize(
    ("inputs", "before", "expected"),
    [
        ("float[n,3,8,9] x", "", (3, 8, 9, False, np.float32)),
        ("float16[1,1,h,w] x", "", (1, None, None, False, np.float16)),
        ("uint8[n,8,9,3] image", FROM_NHWC, (3, 8, 9, True, np.uint8)),
        ("float[n,8,9,6] image", FROM_NHWC, (6, 8, 9, True, np.float32)),
        ("float[n,6,8,9] x", "", (6, 8, 9, False, np.float32)),
        ("float[n,h,w,c] image", FROM_NHWC, (None, None, None, True, np.float32)),
    ],
)
def test_the_layout_is_read_from_the_input(inputs, before, expected, build):
    found = input_layout(build(inputs=inputs, before=before))
    assert (found.channels, found.height, found.width, found.channels_last, found.dtype) == expected


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        ("float[n,3,8,8] x, float[n,2] age", r"2 inputs \(x, age\)"),
        ("float[n,784] x", "2 axes"),
        ("string[n] x", "of type string"),
        ("float[n,3,h,16] x", "does not run on images of 3×8×8"),
    ],
)
def test_an_input_that_cannot_take_the_images_is_refused(inputs, cause, build):
    with pytest.raises(ModelError, match=cause):
        split_model(build(inputs=inputs), SHAPE)


def test_a_size_that_fails_inside_the_graph_is_refused(build):
    model = build("v = Flatten(maps)  y = Gemm(v, w96x5)", inputs="float[n,3,h,w] x")
    split_model(model, SHAPE)
    with pytest.raises(ModelError, match=r"does not run on images of 3×16×16.*--size"):
        split_model(model, (3, 16, 16))


@pytest.mark.parametrize("opset", [9, 17])
def test_a_uint8_nhwc_model_takes_floats_from_0_to_1(opset, build, run_source, run_split):
    before = "image = Cast<to=1>(raw)  " + FROM_NHWC
    model = build(inputs="uint8[n,8,32,3] raw", before=before, opset=opset)
    raw = np.arange(8 * 32 * 3).astype(np.uint8).reshape(1, 8, 32, 3)
    pixels = raw.transpose(0, 3, 1, 2) / np.float32(255)
    pixels[pixels == 1] = 1.2  # must not wrap around
    logits, _ = run_split(split_model(model, (3, 8, 32)), pixels)
    assert_allclose(logits, run_source(model, raw), rtol=1e-5)


def test_a_float16_model_takes_and_gives_float32(build, pixels, run_source, run_split):
    model = build(inputs="float16[n,3,8,8] x", dtype=np.float16)
    logits, _ = run_split(split_model(model, SHAPE), pixels)
    assert_allclose(logits, run_source(model, pixels.astype(np.float16)), atol=0.02)


@pytest.mark.parametrize("opset", [6, 7])
def test_an_old_model_that_lists_its_weights_as_inputs(opset, build, pixels, run_source, run_split):
    model = build(opset=opset, inputs="float[1,3,8,8] x")
    model.ir_version = 3
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("y", 1, [1, 5]))
    for tensor in model.graph.initializer:
        model.graph.input.insert(0, helper.make_tensor_value_info(tensor.name, 1, tensor.dims))
    logits, _ = run_split(split_model(model, SHAPE), pixels)
    assert_allclose(logits, run_source(build(), pixels), atol=1e-4)


@pytest.mark.parametrize(
    ("declared", "target"), [(1, [1, 6]), (1, [1, -1]), (3, [3, 6]), (3, [3, -1]), ("n", [1, -1])]
)
def test_a_batch_size_in_a_reshape_is_freed(
    declared, target, build, pixels, run_source, run_split, fixed_batch
):
    head = "v = Reshape(pooled, target)  y = Gemm<transB=1>(v, w5x6, w5)"
    split = split_model(build(head, inputs=f"float[{declared},3,8,8] x", target=target), SHAPE)
    assert fixed_batch(split) is None
    assert_allclose(run_split(split, pixels)[0], run_source(build(), pixels), atol=1e-4)


def test_a_free_batch_stays_free_beside_a_constant_reshape(build, fixed_batch):
    head = """t = Transpose(phi)  r = Reshape(t, target)  v = Transpose(r)  y = Gemm(v, w6x5)"""
    assert fixed_batch(split_model(build(head, target=[6, -1]), SHAPE)) is None


@pytest.mark.parametrize("batch", [1, 3])
def test_a_batch_size_that_cannot_be_freed_is_kept(
    batch, build, pixels, run_source, run_split, fixed_batch
):
    head = "v = Concat<axis=1>(phi, token)  y = Gemm(v, w8x5)"
    model = build(head, inputs=f"float[{batch},3,8,8] x", token=np.ones((batch, 2), np.float32))
    split = split_model(model, SHAPE)
    assert fixed_batch(split) == batch
    expected = run_source(model, pixels[:6], batch=batch)
    assert_allclose(run_split(split, pixels[:5])[0], expected[:5], atol=1e-4)


def test_a_freed_batch_that_runs_but_mixes_images_is_not_taken(build, fixed_batch):
    head = "m = ReduceMean<keepdims=0>(phi)  v = Div(phi, m)  y = Gemm(v, w6x5)"
    assert fixed_batch(split_model(build(head, inputs="float[1,3,8,8] x"), SHAPE)) == 1


def test_an_opset_that_cannot_be_converted_is_named(build):
    with pytest.raises(ModelError, match=r"(?s)uses opset 3.*with opset 7 or later"):
        split_model(build(opset=3), SHAPE)
