import numpy as np
import pytest
from numpy.testing import assert_allclose

from laplace_serve.calibration_jobs.sources.graph.split import split_model

SHAPE = (3, 8, 8)
HEAD = "pooled = GlobalAveragePool(maps)  phi = Flatten(pooled)  y = Gemm(phi, w6x5)"


def test_stages_are_the_last_cuts_at_each_resolution(build, pixels, run_source, run_split):
    trunk = """
        scaled = Mul(x, w1)
        stem = Conv<pads=[1,1,1,1]>(scaled, w4x3x3x3)
        branch = Conv(stem, w4x4x1x1)
        first = Add(stem, branch)
        inside = Conv(first, w7x4x1x1)
        down = Conv<strides=[2,2]>(inside, w5x7x1x1)
        shortcut = Conv<strides=[2,2]>(first, w5x4x1x1)
        second = Add(down, shortcut)
        maps = Conv<strides=[2,2]>(second, w6x5x1x1)
    """
    model = build(HEAD, trunk=trunk)
    split = split_model(model, SHAPE)
    assert split.stage_shapes == [(4, 8, 8), (5, 4, 4), (6, 2, 2)]
    means = [run_source(model, pixels, name).mean(axis=(2, 3)) for name in ("first", "second")]
    highest = run_source(model, pixels, "maps").max(axis=(2, 3)).clip(min=0)
    expected = np.column_stack([*means, highest.mean(axis=1)])
    assert_allclose(run_split(split, pixels)[1], expected, atol=1e-5)


def test_a_keras_style_graph_is_pooled_over_the_right_axes(build, pixels, run_source, run_split):
    trunk = """
        padded_image = Pad(x, border)
        t1 = Transpose<perm=[0,3,1,2]>(padded_image)
        c1 = Conv(t1, w4x3x3x3)
        t2 = Transpose<perm=[0,2,3,1]>(c1)
        early = Relu(t2)
        padded = Pad(early, border)
        t3 = Transpose<perm=[0,3,1,2]>(padded)
        maps = Conv<strides=[2,2]>(t3, w6x4x3x3)
    """
    model = build(HEAD, trunk=trunk, inputs="float[n,8,8,3] x", border=[0, 1, 1, 0] * 2)
    split = split_model(model, SHAPE)
    assert split.stage_shapes == [(4, 8, 8), (6, 4, 4)]
    early = run_source(model, pixels.transpose(0, 2, 3, 1).copy(), "early")
    assert_allclose(run_split(split, pixels)[1][:, :-1], early.mean(axis=(1, 2)), atol=1e-5)


@pytest.mark.parametrize(
    "head",
    [
        "c = Conv(pooled, w9x6x1x1)  v = Flatten(c)  y = Gemm(v, w9x5)",
        "c = Conv(maps, w5x6x1x1)  y = GlobalAveragePool(c)",
        "v = Flatten(maps)  y = Gemm(v, w96x5)",
        "n = Shape<end=1>(x) s = Concat<axis=0>(n, rest) v = Reshape(maps, s) y = Gemm(v, w96x5)",
    ],
    ids=["layer after pooling", "no pooled features", "flattened", "batch size read from input"],
)
def test_the_final_resolution_is_found_before_any_head(head, build):
    assert split_model(build(head, rest=[-1]), SHAPE).stage_shapes == [(4, 8, 8), (6, 4, 4)]


def test_the_final_resolution_may_be_one_pixel(build):
    model = build("c = Conv(maps, w9x6x4x4)  v = Flatten(c)  y = Gemm(v, w9x5)")
    assert split_model(model, SHAPE).stage_shapes == [(4, 8, 8), (6, 4, 4), (9, 1, 1)]


def test_a_network_without_feature_maps_has_no_stages(build, pixels, run_split):
    split = split_model(build(trunk="v = Flatten(x)  phi = Gemm(v, w192x6)"), SHAPE)
    assert split.stage_shapes == []
    assert run_split(split, pixels)[1].shape == (7, 0)


def test_nodes_out_of_order_give_the_same_backbone(build):
    model, shuffled = build(), build()
    shuffled.graph.node.reverse()
    assert split_model(shuffled, SHAPE).onnx == split_model(model, SHAPE).onnx


def test_notes_in_the_source_do_not_reach_the_backbone(build):
    noted = build()
    noted.graph.node[0].doc_string = "train.py, line 3"
    noted.graph.node[0].metadata_props.add(key="stack_trace", value="train.py, line 3")
    before = noted.SerializeToString()
    assert split_model(noted, SHAPE).onnx == split_model(build(), SHAPE).onnx
    assert noted.SerializeToString() == before
