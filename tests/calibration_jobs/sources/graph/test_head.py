import numpy as np
import onnx.parser
import pytest
from numpy.testing import assert_allclose

from laplace_serve.calibration_jobs.sources.graph import head as head_module
from laplace_serve.calibration_jobs.sources.graph.split import split_model
from laplace_serve.models.base.backbone import LastLayer
from laplace_serve.models.base.errors import ModelError

SHAPE = (3, 8, 8)
LOGITS = "f = Gemm<transB=1>(phi, w5x6, w5)\n"
CONSTANTS = {
    "step": np.float32(0.25),
    "codes": np.arange(-15, 15, dtype=np.int8).reshape(6, 5),
    "halves": np.linspace(-1, 1, 30, dtype=np.float16).reshape(6, 5),
    "variance": np.arange(1, 6, dtype=np.float32),
    "rows": np.array([-1, 5]),
    "spatial": np.array([2, 3]),
}
HEADS = {
    "gemm": "y = Gemm(phi, w6x5, w5)",
    "gemm with alpha and beta": "y = Gemm<alpha=0.5, beta=3.0, transB=1>(phi, w5x6, w1x5)",
    "gemm with one bias for all": "y = Gemm(phi, w6x5, step)",
    "gemm of columns": "t = Transpose(phi)  y = Gemm<transA=1>(t, w6x5, w5)",
    "square gemm": "h = Gemm(phi, w6x5)  r = Relu(h)  y = Gemm<transB=1>(r, w5x5, w5)",
    "matmul and add": "m = MatMul(phi, w6x5)  y = Add(m, w5)",
    "bias first": "m = MatMul(phi, w6x5)  y = Add(w5, m)",
    "weights first": "t = Transpose(phi)  m = MatMul(w5x6, t)  y = Transpose(m)",
    "transposed weights": "t = Transpose(w5x6)  i = Identity(t)  y = MatMul(phi, i)",
    "cast weights": "t = Cast<to=1>(halves)  y = MatMul(phi, t)",
    "constant node": (
        "t = Constant<value=float[6,2]{1,2,3,4,5,6,6,1,4,2,0,9}>()  y = MatMul(phi, t)"
    ),
    "convolution after pooling": "c = Conv(pooled, w5x6x1x1, w5)  y = Squeeze(c, spatial)",
    "convolution before pooling": (
        "c = Conv(maps, w5x6x1x1, w5)  p = GlobalAveragePool(c)  y = Reshape(p, rows)"
    ),
    "convolution before a mean": (
        "c = Conv(maps, w5x6x1x1)  a = Add(c, w5x1x1)  y = ReduceMean<axes=[2,3], keepdims=0>(a)"
    ),
    "idle nodes": LOGITS + "d = Dropout(f)  i = Identity(d)  c = Cast<to=11>(i)  y = Flatten(c)",
    "temperature": LOGITS + "y = Div(f, step)",
    "scale and shifts": LOGITS + "m = Mul(w5b, f)  s = Sub(m, w5c)  y = Sub(w5d, s)",
    "batch norm": LOGITS + "y = BatchNormalization<epsilon=0.5>(f, w5b, w5c, w5d, variance)",
}


@pytest.mark.parametrize("head", HEADS.values(), ids=HEADS)
def test_the_last_layer_reproduces_the_logits(head, build, pixels, run_source, run_split):
    model = build(head, **CONSTANTS)
    split = split_model(model, SHAPE)
    assert split.final_op is None
    assert_allclose(run_split(split, pixels)[0], run_source(model, pixels), rtol=1e-4, atol=1e-4)


def test_quantised_weights_are_read_as_floats(build):
    model = build("t = DequantizeLinear(codes, step)  y = Gemm(phi, t, w5)", **CONSTANTS)
    assert_allclose(split_model(model, SHAPE).last_layer.weight, CONSTANTS["codes"].T * 0.25)


def test_a_layer_inside_a_local_function_is_found(build, pixels, run_source, run_split):
    model = build("y = local.Linear(phi, w5x6, w5)")
    model.opset_import.add(domain="local", version=1)
    function = """<domain: "local", opset_import: ["": 17]>
        Linear (v, weight, bias) => (f) { f = Gemm<transB=1>(v, weight, bias) }"""
    model.functions.append(onnx.parser.parse_function(function))
    logits, _ = run_split(split_model(model, SHAPE), pixels)
    assert_allclose(logits, run_source(build(), pixels), atol=1e-4)


def test_a_layer_without_a_bias_gets_none(build):
    split = split_model(build("m = MatMul(phi, w6x5)  y = Mul(m, step)", **CONSTANTS), SHAPE)
    assert split.last_layer.bias is None
    assert split.last_layer.weight.shape == (5, 6)


@pytest.mark.parametrize(
    ("head", "closing"),
    [
        (LOGITS + "y = Softmax(f)", "Softmax"),
        (LOGITS + "p = Softmax(f)  y = Identity(p)", "Softmax"),
        (LOGITS + "y = LogSoftmax(f)", "LogSoftmax"),
        ("f = Gemm(phi, w6x2)  p = Softmax(f)  y = Log(p)", "LogSoftmax"),
        ("f = Gemm(phi, w6x1, w1)  y = Sigmoid(f)", "Sigmoid"),
        ("f = MatMul(phi, w6)  y = Sigmoid(f)", "Sigmoid"),
    ],
)
def test_a_closing_op_is_named_and_left_off(head, closing, build, pixels, run_source, run_split):
    model = build(head)
    split = split_model(model, SHAPE)
    assert split.final_op == closing
    logits = run_source(model, pixels, "f").reshape(len(pixels), -1)
    assert_allclose(run_split(split, pixels)[0], logits, atol=1e-4)


@pytest.mark.parametrize(
    ("head", "outputs"),
    [
        (LOGITS + "label = ArgMax<axis=1>(f)", "label f"),
        (LOGITS + "label = ArgMax<axis=1>(f)", "label"),
        (LOGITS + "p = Softmax(f)", "phi f p"),
        ("e = Gemm(phi, w6x4)  r = Relu(e)  f = Gemm(r, w4x5)", "e f"),
        (LOGITS + "e = Gemm(phi, w6x4)  p = Softmax(f)", "e p"),
        (LOGITS + "e = Gemm(phi, w6x4)  logits = Identity(f)", "e logits"),
        (LOGITS + "features = Identity(phi)  stages = Identity(f)", "features stages"),
    ],
)
def test_the_classifier_is_found_among_other_outputs(
    head, outputs, build, pixels, run_source, run_split
):
    model = build(head, outputs=outputs)
    logits, _ = run_split(split_model(model, SHAPE), pixels)
    assert_allclose(logits, run_source(model, pixels, "f"), atol=1e-4)


@pytest.mark.parametrize(
    ("head", "outputs", "cause"),
    [
        (LOGITS + "y = Sigmoid(f)", "y", "multi-label"),
        (LOGITS + "y = Sigmoid(f)", "f y", "multi-label"),
        ("f = Gemm(phi, w6x1)  y = Softmax(f)", "y", "over one logit"),
        (LOGITS + "y = Softmax<axis=0>(f)", "y", "not the Softmax of each"),
        (LOGITS + "q = Gemm(phi, w6x1)  y = Sigmoid(q)", "f y", "several heads"),
        (LOGITS + "y = Gemm(phi, w6x4)", "f y", r"several heads \(f, y\)"),
        ("", "phi", "comes from Relu, not from a last linear layer"),
        ("y = Gemm(phi, absent)", "y", "cannot load"),
        ("", "x", "is not computed"),
        (LOGITS + "y = Tanh(f)", "y", "comes from Tanh"),
        (LOGITS + "y = Concat<axis=1>(f, phi)", "y", "Detectors"),
        ("y = Conv(maps, w5x6x1x1)", "y", "80 values an image.*segmenter"),
        ("c = Conv(maps, w5x6x1x1)  y = GlobalMaxPool(c)", "y", "comes from GlobalMaxPool"),
        ("e = Gemm(phi, w6x4)  f = Gemm(e, w4x5)  y = Tanh(f)", "e y", "comes from Tanh"),
        (
            "c = Conv(maps, w5x6x1x1)  p = Softmax<axis=1>(c)  y = GlobalAveragePool(p)",
            "y",
            "comes from Softmax",
        ),
        (LOGITS + "q = QuantizeLinear(f, step)  y = DequantizeLinear(q, step)", "y", "quantised"),
        (
            "q, s, z = DynamicQuantizeLinear(phi)  m = MatMulInteger(q, codes, z)"
            "  c = Cast<to=1>(m)  y = Mul(c, s)",
            "y",
            "quantised",
        ),
        (
            "m = ReduceMean<axes=[0]>(phi)  d = Sub(phi, m)  y = Gemm(d, w6x5)",
            "y",
            "mix the images",
        ),
    ],
)
def test_what_is_not_a_classifier_is_refused_with_the_cause(head, outputs, cause, build):
    with pytest.raises(ModelError, match=cause):
        split_model(build(head, outputs=outputs, **CONSTANTS), SHAPE)


def test_weights_that_are_not_finite_are_refused(build):
    with pytest.raises(ModelError, match="not finite"):
        split_model(build(w5=np.full(5, np.nan, np.float32)), SHAPE)


def test_a_saturated_softmax_does_not_hide_a_wrong_layer(build, pixels, run_source, monkeypatch):
    model = build(LOGITS + "y = Softmax(f)", w5=np.array([200, 0, 0, 0, 0], np.float32))
    assert (run_source(model, pixels)[:, 0] == 1).all()
    read_linear = head_module.read_linear

    def misread(flow, node):
        layer = read_linear(flow, node)
        return LastLayer(layer.weight[::-1], layer.bias)

    monkeypatch.setattr(head_module, "read_linear", misread)
    with pytest.raises(ModelError, match="does not reproduce"):
        split_model(model, SHAPE)


@pytest.mark.parametrize("between", ["b = Identity(c)", "b = Add(c, w5x1x1)"])
def test_an_activation_between_the_last_layer_and_the_pooling_is_explained(between, build):
    head = f"c = Conv(maps, w5x6x1x1)  {between}  r = Relu(b)  y = GlobalAveragePool(r)"
    with pytest.raises(ModelError, match=r"from Relu.*not linear.*SqueezeNet.*pooling and then"):
        split_model(build(head), SHAPE)


def test_tensors_may_have_the_names_that_the_split_gives_its_own(
    build, pixels, run_source, run_split
):
    names = {
        "x": "pixels",
        "c1": "source/pixels",
        "early": "laplace_serve/features/0",
        "c2": "source/laplace_serve/features/0",
        "maps": "laplace_serve/trial/0",
        "w5": "laplace_serve/stages/0",
    }
    model = build()
    for value in (*model.graph.input, *model.graph.initializer):
        value.name = names.get(value.name, value.name)
    for node in model.graph.node:
        for side in (node.input, node.output):
            side[:] = [names.get(name, name) for name in side]
    logits, _ = run_split(split_model(model, SHAPE), pixels)
    assert_allclose(logits, run_source(build(), pixels), atol=1e-4)
