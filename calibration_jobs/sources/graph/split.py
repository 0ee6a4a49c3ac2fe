"""Cut a classifier into a backbone and its last linear layer."""

from dataclasses import dataclass, field
from functools import partial

import numpy as np
import onnx
from onnx import TensorProto, helper

from ....models.base.backbone import FEATURES, STAGES, LastLayer
from ....models.base.errors import ModelError
from ....models.engines.one_by_one import quantises_dynamically
from .batch_axis import freed_reshapes
from .batch_mates import depends_on_batch_mates
from .dataflow import Additions, Dataflow
from .head import Head, find_head, heads_behind_outputs, last_of
from .inputs import check_fits, input_adapter, input_layout, pixels_input
from .linear import takes_columns
from .probe import Probe, run_probe
from .stages import find_stages, possible_taps, stage_nodes
from .tidy import tidied
from .verify import check_answers, check_backbone, tolerance_for

_ONE_A_CALL = (
    "The images of a batch would change each other's answers, as with dynamic quantisation. "
    "So the network runs one image a call, here and wherever the bundle is loaded."
)


@dataclass(frozen=True)
class SplitModel:
    onnx: bytes = field(repr=False)  # from INPUT to FEATURES and STAGES
    last_layer: LastLayer
    closing: str | None  # "Softmax", "LogSoftmax" or "Sigmoid"
    stage_shapes: list[tuple[int, int, int]]  # (c, h, w) of each tensor pooled into STAGES
    one_image_a_call: bool = False  # since an image's answer would depend on its batch mates

    @property
    def notes(self) -> tuple[str, ...]:
        return (_ONE_A_CALL,) if self.one_image_a_call else ()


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
    values = [head.logits, head.output]
    take_probe = partial(run_probe, flow, layout, shape, values=values, shapes=measured)
    probe = take_probe()
    check_answers(head, probe)

    stages = find_stages(taps, probe.shapes)
    stage_shapes = [tap.shape(probe.shapes) for tap in stages]
    widths = {FEATURES: head.last_layer.weight.shape[1]}
    nodes = input_adapter(flow.model, layout)
    nodes += _feature_nodes(flow, head, rank=len(probe.shapes[head.features]))
    if stages:
        widths[STAGES] = sum(channels for channels, _, _ in stage_shapes[:-1]) + 1
        nodes += stage_nodes(stages)

    def backbone(batch: int | None, replacements: list[onnx.NodeProto]) -> bytes:
        outputs = [
            helper.make_tensor_value_info(name, TensorProto.FLOAT, [batch or "n", width])
            for name, width in widths.items()
        ]
        return flow.extract([pixels_input(batch, shape)], outputs, [*nodes, *replacements])

    def verified(graph: bytes, against: Probe) -> bytes:
        check_backbone(graph, head, against, tolerance_for(flow))
        return graph

    was_traced_fixed = layout.batch is not None or probe.batch == 1
    freed = freed_reshapes(flow, head.features, probe.batch) if was_traced_fixed else []
    graph = backbone(None, freed)
    if not (mixes := quantises_dynamically(graph)):
        try:
            verified(graph, probe)
        except ModelError:
            # The batch size is written in too deeply; the engine feeds such a graph in pieces.
            graph = verified(backbone(probe.batch, []), probe)
        mixes = depends_on_batch_mates(graph, probe.pixels)
    if mixes:
        try:
            graph = verified(backbone(1, freed if probe.batch > 1 else []), take_probe(alone=True))
        except ModelError as error:
            if (layout.batch or 1) == 1:
                raise
            raise ModelError(
                f"The model takes only batches of {layout.batch}, whose images change each other's "
                "answers, as with dynamic quantisation. Export it with a batch size of 1."
            ) from error
    return SplitModel(graph, head.last_layer, head.closing, stage_shapes, mixes)


def classifier_outputs(model: onnx.ModelProto) -> tuple[list[str], list[str]]:
    """The outputs that a linear layer makes, and those of them that feed no further layer."""
    flow = Dataflow(tidied(model))
    heads, _ = heads_behind_outputs(flow)
    return [head.output for head in heads], [head.output for head in last_of(flow, heads)]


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
