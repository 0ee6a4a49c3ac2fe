"""Small classifiers, written in ONNX's text format with seeded weights."""

import re

import numpy as np
import onnx.parser
import onnxruntime
import pytest
from onnx import numpy_helper

from laplace_serve.models.base.backbone import Backbone
from laplace_serve.models.engines import open_engine

# From x (3×8×8) to early (4×8×8), maps (6×4×4), pooled (6×1×1) and phi (6).
TRUNK = """
    c1 = Conv<pads=[1,1,1,1]>(x, w4x3x3x3)
    early = Relu(c1)
    c2 = Conv<pads=[1,1,1,1], strides=[2,2]>(early, w6x4x3x3)
    maps = Relu(c2)
    pooled = GlobalAveragePool(maps)
    phi = Flatten(pooled)
"""


@pytest.fixture
def build():
    """A name such as w5x6 stands for random weights of that shape; w5x6b for other ones."""

    def build(
        head="y = Gemm<transB=1>(phi, w5x6, w5)",
        *,
        before="",
        trunk=TRUNK,
        inputs="float[n,3,8,8] x",
        outputs="y",
        opset=17,
        dtype=np.float32,
        **constants,
    ):
        body = "\n".join([before, trunk, head])
        model = onnx.parser.parse_model(
            f'<ir_version: 8, opset_import: ["": {opset}]> g ({inputs}) => () {{ {body} }}'
        )
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs.split())
        for name, sizes in re.findall(r"\b(w(\d+(?:x\d+)*)[a-z]?)\b", body):
            random = np.random.default_rng(list(name.encode()))
            weight = random.normal(0.1, 0.5, [int(size) for size in sizes.split("x")])
            constants.setdefault(name, weight.astype(dtype))
        for name, value in constants.items():
            model.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
        return model

    return build


@pytest.fixture
def pixels():
    return np.random.default_rng(1).random((7, 3, 8, 8), np.float32)


@pytest.fixture
def run_source():
    def run_source(model, images, output="y", batch=None):
        model = onnx.load_model_from_string(model.SerializeToString())
        del model.graph.output[:]
        model.graph.output.add(name=output)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = 3
        session = onnxruntime.InferenceSession(model.SerializeToString(), options)
        name = session.get_inputs()[0].name
        pieces = np.split(images, len(images) // (batch or len(images)))
        return np.concatenate([session.run(None, {name: piece})[0] for piece in pieces])

    return run_source


@pytest.fixture
def run_split():
    def run_split(split, images):
        """The logits and the stages."""
        features, stages = open_engine(Backbone(split.onnx), device="cpu", threads=1).run(images)
        assert features.dtype == stages.dtype == np.float32
        return split.last_layer.logits(features), stages

    return run_split


@pytest.fixture
def fixed_batch():
    """The batch size that a split's backbone is tied to, or None."""

    def fixed_batch(split):
        (value,) = onnx.load_model_from_string(split.onnx).graph.input
        return value.type.tensor_type.shape.dim[0].dim_value or None

    return fixed_batch
