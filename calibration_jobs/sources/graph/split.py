"""Cut a classifier into a backbone and its last linear layer."""

from dataclasses import dataclass, field
from functools import partial

import numpy as np
import onnx
from onnx import TensorProto, helper

from ....models.base.backbone import FEATURES, STAGES, LastLayer
from ....models.base.errors import ModelError
from ....models.engines.one_by_one import quantises_dynamically
from .dataflow import Dataflow, NodeBuilder
from .head import GraphHead, final_heads, find_head, output_heads
from .inputs import check_fits, input_adapter, input_layout, pixels_input
from .linear import takes_columns
from .normalise import normalised_copy
from .stages import find_stages, possible_taps, stage_nodes
from .trial_run import TrialRun, run_trial
from .verify import check_answers, check_backbone, depends_on_batch, tolerance_for

_ONE_A_CALL = (
    "The images of a batch would change each other's answers, as with dynamic quantisation. "
    "So the network runs one image a call, here and wherever the bundle is loaded."
)


@dataclass(frozen=True)
class SplitModel:
    onnx: bytes = field(repr=False)  # from INPUT to FEATURES and STAGES
    last_layer: LastLayer
    final_op: str | None  # "Softmax", "LogSoftmax" or "Sigmoid"
    stage_shapes: list[tuple[int, int, int]]  # (c, h, w) of each tensor pooled into STAGES
    one_image_a_call: bool = False  # since an image's answer would depend on the rest of its batch

    @property
    def notes(self) -> tuple[str, ...]:
        return (_ONE_A_CALL,) if self.one_image_a_call else ()


def split_model(model: onnx.ModelProto, shape: tuple[int, int, int]) -> SplitModel:
    """Split for images of `shape` (c, h, w), and verify that Wφ + b gives the model's answers.

    The same model and shape always give the same bytes, and `model` is left as it is.
    """
    layout = input_layout(model)
    check_fits(layout, shape)
    flow = Dataflow(normalised_copy(model))
    head = find_head(flow)
    taps = possible_taps(flow, head.features)
    measured = [head.features, *(tap.tensor for tap in taps)]
    values = [head.logits, head.output]
    trial_run = partial(run_trial, flow, layout, shape, values=values, shapes=measured)
    trial = trial_run()
    check_answers(head, trial)

    stages = find_stages(taps, trial.shapes)
    stage_shapes = [tap.shape(trial.shapes) for tap in stages]
    widths = {FEATURES: head.last_layer.weight.shape[1]}
    nodes = input_adapter(flow.model, layout)
    nodes += _feature_nodes(flow, head, rank=len(trial.shapes[head.features]))
    if stages:
        widths[STAGES] = sum(channels for channels, _, _ in stage_shapes[:-1]) + 1
        nodes += stage_nodes(stages)

    def backbone(batch: int | None, replacements: list[onnx.NodeProto]) -> bytes:
        outputs = [
            helper.make_tensor_value_info(name, TensorProto.FLOAT, [batch or "n", width])
            for name, width in widths.items()
        ]
        return flow.extract([pixels_input(batch, shape)], outputs, [*nodes, *replacements])

    def verified(graph: bytes, against: TrialRun) -> bytes:
        check_backbone(graph, head, against, tolerance_for(flow))
        return graph

    was_traced_fixed = layout.batch is not None or trial.batch == 1
    freed = _dynamic_batch_reshapes(flow, head.features, trial.batch) if was_traced_fixed else []
    graph = backbone(None, freed)
    if not (mixes := quantises_dynamically(graph)):
        try:
            verified(graph, trial)
        except ModelError:
            # The batch size is written in too deeply; the engine feeds such a graph in pieces.
            graph = verified(backbone(trial.batch, []), trial)
        mixes = depends_on_batch(graph, trial.pixels)
    if mixes:
        try:
            graph = verified(backbone(1, freed if trial.batch > 1 else []), trial_run(alone=True))
        except ModelError as error:
            if (layout.batch or 1) == 1:
                raise
            raise ModelError(
                f"The model takes only batches of {layout.batch}, whose images change each other's "
                "answers, as with dynamic quantisation. Export it with a batch size of 1."
            ) from error
    return SplitModel(graph, head.last_layer, head.final_op, stage_shapes, mixes)


def classifier_outputs(model: onnx.ModelProto) -> tuple[list[str], list[str]]:
    """The outputs that a linear layer makes, and those of them that feed no further layer."""
    flow = Dataflow(normalised_copy(model))
    heads, _ = output_heads(flow)
    return [head.output for head in heads], [head.output for head in final_heads(flow, heads)]


def _feature_nodes(flow: Dataflow, head: GraphHead, rank: int) -> list[onnx.NodeProto]:
    """Nodes from the last layer's input to FEATURES."""
    new = NodeBuilder("features")
    features = new.add("Cast", head.features, to=TensorProto.FLOAT)
    if head.linear.op_type == "Conv":
        features = new.add("GlobalAveragePool", features)
    elif rank == 2 and takes_columns(flow, head.linear):
        features = new.add("Transpose", features, perm=[1, 0])
    target = new.constant([-1, head.last_layer.weight.shape[1]], np.int64)
    new.add("Reshape", features, target, output=FEATURES)
    return new.nodes


def _dynamic_batch_reshapes(flow: Dataflow, features: str, batch: int) -> list[onnx.NodeProto]:
    """Reshape nodes to replace those into which the export wrote its batch size.

    That the first axis is the batch is a guess, which the caller has to verify.
    """
    new = NodeBuilder("batch")
    for node in flow.varying_nodes(features):
        if node.op_type != "Reshape" or not flow.is_constant(node.input[1]):
            continue
        first, *rest = flow.constant(node.input[1]).tolist() or [0]
        if first <= 0 or first % batch:
            continue
        # Only one axis may be inferred (-1); 0 copies the size from the input.
        target = new.constant([0 if -1 in rest else -1, *rest], np.int64)
        new.add("Reshape", node.input[0], target, output=node.output[0])
    return new.nodes
