"""Find a classifier's last linear layer by walking back from its outputs, and read W and b."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx
from scipy import special

from ....models.base.backbone import LastLayer, in_float32
from ....models.base.errors import ModelError
from .dataflow import Dataflow, attribute

_LINEAR_OPS = ("Gemm", "MatMul", "Conv")
# The ops that may follow the logits, and what each computes. None stands for no op.
FINAL_OPS: dict[str | None, Callable[[np.ndarray], np.ndarray]] = {
    None: np.asarray,
    "Softmax": partial(special.softmax, axis=1),
    "LogSoftmax": partial(special.log_softmax, axis=1),
    "Sigmoid": special.expit,
}
_RESHAPING_OPS = (
    *("Flatten", "Reshape", "Squeeze", "Unsqueeze", "Transpose"),
    *("Identity", "Dropout", "Cast", "CastLike"),
)
# A mean over positions commutes with a linear layer that is applied at each of them.
_AVERAGING_OPS = ("GlobalAveragePool", "AveragePool", "ReduceMean")
_QUANTISED_OP = re.compile(r"QLinear|QGemm|Integer|QuantizeLinear|Dequantize|Quantize|NBits")


@dataclass(frozen=True)
class GraphHead:
    linear: onnx.NodeProto
    last_layer: LastLayer
    final_op: str | None
    features: str  # the tensor that the linear node takes
    logits: str  # the tensor that should equal Wφ + b
    output: str  # the same after the final op
    is_last: bool  # An embedding may come out of a linear layer too, but feeds another.


def find_head(flow: Dataflow) -> GraphHead:
    heads, faults = output_heads(flow)
    if not (heads := [head for head in heads if head.is_last]):
        raise faults[0] if faults else ModelError("The model has no output. Export it again.")
    head = _only_classifier(heads)
    count = len(head.last_layer.weight)
    if head.final_op == "Sigmoid" and count > 1:
        raise ModelError(
            f"The model ends in a Sigmoid over {count} logits, so it is multi-label, and only "
            "models that choose one class can be calibrated. If it does choose one, export it "
            "without the Sigmoid."
        )
    if head.final_op in ("Softmax", "LogSoftmax") and count == 1:
        raise ModelError(
            f"The model ends in a {head.final_op} over one logit, which gives the same answer to "
            "every image. Export it with a Sigmoid, or with nothing after the logit."
        )
    return head


def output_heads(flow: Dataflow) -> tuple[list[GraphHead], list[ModelError]]:
    """The linear layer of each output that has one, and why each of the others has none."""
    hidden: set[str] = set()  # the tensors that lead to a layer
    for node in reversed(flow.nodes):
        if _is_layer(node) or hidden.intersection(node.output):
            hidden.update(flow.varying_inputs(node))
    heads, faults = [], []
    for output in flow.outputs:
        try:
            heads.append(_head_of(flow, output, hidden))
        except ModelError as fault:
            faults.append(fault)
    return heads, faults


def takes_columns(flow: Dataflow, linear: onnx.NodeProto) -> bool:
    """Whether a matrix of features reaches this node as (d, n)."""
    if _operand_position(flow, linear) == 0:
        return bool(attribute(linear, "transA", 0))
    return not attribute(linear, "transB", 0)


def _head_of(flow: Dataflow, output: str, hidden: set[str]) -> GraphHead:
    def step_back(tensor: str, *op_types: str) -> str:
        while (node := flow.producer.get(tensor)) and node.op_type in op_types:
            tensor = node.input[0]
        return tensor

    def op_of(tensor: str) -> str | None:
        return flow.producer[tensor].op_type if tensor in flow.producer else None

    scores = output
    if op_of(label := step_back(output, *_RESHAPING_OPS)) == "ArgMax":
        scores = flow.producer[label].input[0]
    last = step_back(scores, *_RESHAPING_OPS)
    final_op, logits = None, scores
    if last in flow.producer and op_of(last) in FINAL_OPS:
        final_op, logits = op_of(last), flow.producer[last].input[0]
    elif op_of(last) == "Log" and op_of(inner := flow.producer[last].input[0]) == "Softmax":
        final_op, logits = "LogSoftmax", flow.producer[inner].input[0]

    affine: list[onnx.NodeProto] = []
    tensor = step_back(logits, *_RESHAPING_OPS, *_AVERAGING_OPS)
    while (node := flow.producer.get(tensor)) and _is_affine(flow, node):
        affine.insert(0, node)
        tensor = step_back(flow.varying_inputs(node)[0], *_RESHAPING_OPS, *_AVERAGING_OPS)
    layer = read_linear(flow, node) if node else None
    if node is None or layer is None:
        raise _no_head(flow, output, node)
    for after in affine:
        layer = _fold(flow, layer, after)
    features, is_last = flow.varying_inputs(node)[0], node.output[0] not in hidden
    return GraphHead(node, in_float32(layer), final_op, features, logits, scores, is_last)


def _only_classifier(heads: list[GraphHead]) -> GraphHead:
    named = [head for head in heads if head.output.lower() == "logits"]
    normalised = [head for head in heads if head.final_op in ("Softmax", "LogSoftmax")]
    for group in (heads, named, normalised):
        if len({head.linear.output[0] for head in group}) == 1:
            # Where both logits and probabilities are outputs, the latter tell the final op.
            same_layer = [head for head in heads if head.linear is group[0].linear]
            return next((head for head in same_layer if head.final_op), group[0])
    raise ModelError(
        f"The model has several heads ({', '.join(head.output for head in heads)}), and a bundle "
        "calibrates one. Keep only its output, for instance with onnx.utils.extract_model."
    )


def _no_head(flow: Dataflow, output: str, obstacle: onnx.NodeProto | None) -> ModelError:
    for node in reversed(flow.varying_nodes(output)):
        if _QUANTISED_OP.search(node.op_type):
            return ModelError(
                f"The model's last layer is quantised to integers ({node.op_type}), so its logits "
                "are not linear in its features. Use the float model, or leave the last layer "
                "out of the quantisation (nodes_to_exclude)."
            )
        if _is_layer(node):
            break
    source = f"comes from {obstacle.op_type}" if obstacle else "is not computed"
    return ModelError(
        f"The model's output {output!r} {source}, not from a last linear layer (Gemm, MatMul or "
        "1×1 convolution, with constant weights), so its scores are not linear in any features. "
        "Detectors, segmenters and feature extractors cannot be calibrated. If that step only "
        "rescales finished logits, leave it out, so that the model ends at its logits. If it lies "
        "before the pooling, as ReLU does in SqueezeNet, fine-tune the network with pooling and "
        "then a linear layer as its last steps."
    )


def read_linear(flow: Dataflow, node: onnx.NodeProto) -> LastLayer | None:
    """The layer that one node applies, in float64; None if it is not a linear layer."""
    position = _operand_position(flow, node)
    if node.op_type not in _LINEAR_OPS or position not in (0, 1):
        return None
    weight = _value(flow, node.input[1 - position])
    bias = _value(flow, node.input[2]) if len(node.input) > 2 and node.input[2] else None
    if node.op_type == "Conv":
        is_plain = attribute(node, "group", 1) == 1 and not any(attribute(node, "pads", []))
        is_pointwise = is_plain and position == 0 and weight.shape[2:] == (1, 1)
        return LastLayer(weight[:, :, 0, 0], bias) if is_pointwise else None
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


def _is_affine(flow: Dataflow, node: onnx.NodeProto) -> bool:
    """Whether a node only scales or shifts its input by constants."""
    position = _operand_position(flow, node)
    if node.op_type in ("Add", "Sub", "Mul"):
        return position is not None
    return node.op_type in ("Div", "BatchNormalization") and position == 0


def _fold(flow: Dataflow, layer: LastLayer, node: onnx.NodeProto) -> LastLayer:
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


def _is_layer(node: onnx.NodeProto) -> bool:
    return any(op_type in node.op_type for op_type in _LINEAR_OPS)  # MatMulInteger, QGemm, …
