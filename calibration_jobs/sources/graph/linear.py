"""Read W and b from the nodes that spell out a linear layer."""

import numpy as np
import onnx

from ....models.base.backbone import LastLayer
from ....models.base.errors import ModelError
from .dataflow import Dataflow, attribute

LINEAR_OPS = ("Gemm", "MatMul", "Conv")


def read_linear(flow: Dataflow, node: onnx.NodeProto) -> LastLayer | None:
    """The layer that one node applies, in float64; None if it is not a linear layer."""
    position = _operand_position(flow, node)
    if node.op_type not in LINEAR_OPS or position not in (0, 1):
        return None
    weight = _value(flow, node.input[1 - position])
    bias = _value(flow, node.input[2]) if len(node.input) > 2 and node.input[2] else None
    if node.op_type == "Conv":
        if position != 0 or not _is_pointwise(node, weight):
            return None
        return LastLayer(weight[:, :, 0, 0], bias)
    if weight.ndim == 1:  # a dot product: one logit
        weight = weight[:, None] if position == 0 else weight[None]
    if weight.ndim != 2:
        return None
    if attribute(node, "transB" if position == 0 else "transA", 0):
        weight = weight.T
    weight = attribute(node, "alpha", 1.0) * (weight.T if position == 0 else weight)
    if bias is not None:
        bias = attribute(node, "beta", 1.0) * _per_logit(bias, len(weight))
    return LastLayer(weight, bias)


def takes_columns(flow: Dataflow, linear: onnx.NodeProto) -> bool:
    """Whether a matrix of features reaches this node as (d, n)."""
    if _operand_position(flow, linear) == 0:
        return bool(attribute(linear, "transA", 0))
    return not attribute(linear, "transB", 0)


def is_affine(flow: Dataflow, node: onnx.NodeProto) -> bool:
    """Whether a node only scales or shifts its input by constants."""
    position = _operand_position(flow, node)
    if node.op_type in ("Add", "Sub", "Mul"):
        return position is not None
    return node.op_type in ("Div", "BatchNormalization") and position == 0


def fold(flow: Dataflow, layer: LastLayer, node: onnx.NodeProto) -> LastLayer:
    """The layer that equals `layer` followed by an affine node."""
    count = len(layer.weight)
    constants = [name for name in node.input if flow.is_constant(name)]
    first, *rest = (_per_logit(_value(flow, name), count) for name in constants)
    scale, shift = np.ones(count), None
    match node.op_type:
        case "Add":
            shift = first
        case "Sub" if _operand_position(flow, node) == 0:
            shift = -first
        case "Sub":
            scale, shift = -scale, first
        case "Mul":
            scale = first
        case "Div":
            scale = 1 / first
        case _:
            offset, mean, variance = rest
            scale = first / np.sqrt(variance + attribute(node, "epsilon", 1e-5))
            shift = offset - scale * mean
    if layer.bias is not None:
        shift = scale * layer.bias + (0 if shift is None else shift)
    return LastLayer(scale[:, None] * layer.weight, shift)


def _operand_position(flow: Dataflow, node: onnx.NodeProto) -> int | None:
    """Which input is not a constant, if just one is."""
    positions = [i for i, name in enumerate(node.input) if name and not flow.is_constant(name)]
    if len(positions) == 1 and node.input[positions[0]] in flow.varying:
        return positions[0]
    return None


def _is_pointwise(conv: onnx.NodeProto, weight: np.ndarray) -> bool:
    return (
        weight.shape[2:] == (1, 1)
        and attribute(conv, "group", 1) == 1
        and not any(attribute(conv, "pads", []))
    )


def _value(flow: Dataflow, name: str) -> np.ndarray:
    return flow.constant(name).astype(np.float64)


def _per_logit(values: np.ndarray, count: int) -> np.ndarray:
    # An export with a fixed batch may repeat the constant for each image.
    if values.size % count == 0:
        return values.reshape(-1, count)[0]
    if len(np.unique(values)) == 1:
        return np.full(count, values.flat[0])
    raise ModelError(
        f"The model combines its {count} logits with a constant of shape {values.shape}, so it is "
        "not a plain classifier. Export it so that it ends at its logits."
    )
