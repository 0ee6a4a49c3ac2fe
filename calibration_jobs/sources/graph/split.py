"""Cut a classifier into a backbone and its last linear layer."""

from dataclasses import dataclass, field

import numpy as np
import onnx
from onnx import TensorProto, helper

from ....models.backbone import FEATURES, STAGES, LastLayer
from ....models.errors import ModelError
from .batch_axis import freed_reshapes
from .dataflow import Additions, Dataflow
from .head import Head, find_head
from .inputs import check_fits, input_adapter, input_layout, pixels_input
from .linear import takes_columns
from .probe import run_probe
from .stages import find_stages, possible_taps, stage_nodes
from .tidy import tidied
from .verify import check_answers, check_backbone, tolerance_for


@dataclass(frozen=True)
class SplitModel:
    onnx: bytes = field(repr=False)  # from INPUT to FEATURES and STAGES
    last_layer: LastLayer
    closing: str | None  # "Softmax", "LogSoftmax" or "Sigmoid"
    stage_shapes: list[tuple[int, int, int]]  # (c, h, w) of each tensor pooled into STAGES


def split_model(model: onnx.ModelProto, shape: tuple[int, int, int]) -> SplitModel:
    """Split for images of `shape` (c, h, w), and verify that Wφ + b gives the model's answers.

    The same model and shape always give the same bytes, and `model` is left as it is.
    """
    layout = input_layout(model)
    check_fits(layout, shape)
    flow = Dataflow(tidied(model))
    head = find_head(flow)
    taps = possible_taps(flow, head.features)
    measured = [head.features, *(tap.tensor for tap in taps)]
    probe = run_probe(flow, layout, shape, values=[head.logits, head.output], shapes=measured)
    check_answers(head, probe)

    stages = find_stages(taps, probe.shapes)
    stage_shapes = [tap.shape(probe.shapes) for tap in stages]
    widths = {FEATURES: head.last_layer.weight.shape[1]}
    nodes = input_adapter(flow.model, layout)
    nodes += _feature_nodes(flow, head, rank=len(probe.shapes[head.features]))
    if stages:
        widths[STAGES] = sum(channels for channels, _, _ in stage_shapes[:-1]) + 1
        nodes += stage_nodes(stages)

    def verified_backbone(batch: int | None, replacements: list[onnx.NodeProto]) -> bytes:
        outputs = [
            helper.make_tensor_value_info(name, TensorProto.FLOAT, [batch or "n", width])
            for name, width in widths.items()
        ]
        graph = flow.extract([pixels_input(batch, shape)], outputs, [*nodes, *replacements])
        check_backbone(graph, head, probe, tolerance_for(flow))
        return graph

    was_traced_fixed = layout.batch is not None or probe.batch == 1
    try:
        freed = freed_reshapes(flow, head.features, probe.batch) if was_traced_fixed else []
        graph = verified_backbone(None, freed)
    except ModelError:
        # The batch size is written in too deeply; the engine feeds such a graph in pieces.
        graph = verified_backbone(probe.batch, [])
    return SplitModel(graph, head.last_layer, head.closing, stage_shapes)


def _feature_nodes(flow: Dataflow, head: Head, rank: int) -> list[onnx.NodeProto]:
    """Nodes from the last layer's input to FEATURES."""
    new = Additions("features")
    features = new.add("Cast", head.features, to=TensorProto.FLOAT)
    if head.linear.op_type == "Conv":
        features = new.add("GlobalAveragePool", features)
    elif rank == 2 and takes_columns(flow, head.linear):
        features = new.add("Transpose", features, perm=[1, 0])
    target = new.constant([-1, head.last_layer.weight.shape[1]], np.int64)
    new.add("Reshape", features, target, output=FEATURES)
    return new.nodes
