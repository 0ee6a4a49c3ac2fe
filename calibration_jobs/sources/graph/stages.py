"""Find the stages of a convolutional network, and pool them."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import TensorProto

from ....models.base.backbone import STAGES
from .dataflow import Dataflow, NodeBuilder, attribute

# ONNX defines these on NCHW only, so they reveal where the channels are.
_CONVOLUTIONS = ("Conv", "FusedConv", "ConvInteger", "QLinearConv")
_AXIS_LOSING_OPS = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Gather", "SplitToSequence")
_NCHW = (0, 1, 2, 3)


@dataclass(frozen=True)
class Tap:
    tensor: str
    to_nchw: tuple[int, ...]  # the Transpose that would put its axes in that order
    pooled: bool  # whether a pooling node made it

    def shape(self, shapes: dict[str, tuple[int, ...]]) -> tuple[int, int, int]:
        _, channels, height, width = (shapes[self.tensor][axis] for axis in self.to_nchw)
        return channels, height, width


def possible_taps(flow: Dataflow, features: str) -> list[Tap]:
    """The feature maps that the whole computation passes through, in order."""
    nodes = flow.varying_nodes(features)
    orders = _axis_orders(flow, nodes)
    readers = Counter(name for node in nodes for name in flow.varying_inputs(node))
    readers[features] += 1
    unread = {name for name in readers if name not in flow.producer}
    taps = []
    for node in nodes:
        for name in flow.varying_inputs(node):
            readers[name] -= 1
        unread = {name for name in (*unread, *node.output) if readers[name]}
        name = node.output[0]
        if unread == {name} and name in orders and not _is_padded_or_quantised(flow, node):
            pooled = "Pool" in node.op_type or "Reduce" in node.op_type
            taps.append(Tap(name, orders[name], pooled))
    return taps


def _is_padded_or_quantised(flow: Dataflow, node: onnx.NodeProto) -> bool:
    """Whether a node gives only a padded or quantised form of an earlier tensor."""
    while node.op_type in ("Transpose", "Identity", "Cast") and node.input[0] in flow.producer:
        node = flow.producer[node.input[0]]
    return node.op_type in ("Pad", "QuantizeLinear")


def _axis_orders(flow: Dataflow, nodes: list[onnx.NodeProto]) -> dict[str, tuple[int, ...]]:
    """Where n, c, h and w lie in each tensor that follows a convolution."""
    orders: dict[str, tuple[int, ...]] = {}
    for node in nodes:
        known = [orders[name] for name in flow.varying_inputs(node) if name in orders]
        if node.op_type in _CONVOLUTIONS:
            orders[node.output[0]] = _NCHW
        elif known and node.op_type == "Transpose":
            if len(permutation := attribute(node, "perm", [])) == 4:
                orders[node.output[0]] = tuple(permutation.index(axis) for axis in known[0])
        elif known and node.op_type not in _AXIS_LOSING_OPS:
            orders.update(dict.fromkeys(node.output, known[0]))
    return orders


def find_stages(taps: list[Tap], shapes: dict[str, tuple[int, ...]]) -> list[Tap]:
    """The last tap at each resolution, or none for a network that works at only one."""
    last_at: dict[tuple[int, int], Tap] = {}
    for tap in taps:
        if len(shapes[tap.tensor]) != 4:
            continue
        resolution = tap.shape(shapes)[1:]
        if tap.pooled and resolution == (1, 1):  # the global pooling
            break
        last_at.pop(resolution, None)
        last_at[resolution] = tap
    return list(last_at.values()) if len(last_at) > 1 else []


def stage_nodes(stages: list[Tap]) -> list[onnx.NodeProto]:
    """Nodes from the tapped tensors to STAGES."""
    new = NodeBuilder("stages")
    statistics = []
    for tap in stages:
        maps = new.add("Cast", tap.tensor, to=TensorProto.FLOAT)
        if tap.to_nchw != _NCHW:
            maps = new.add("Transpose", maps, perm=tap.to_nchw)
        statistics.append(_peak(new, maps) if tap is stages[-1] else _pool(new, maps))
    new.add("Concat", *statistics, output=STAGES, axis=1)
    return new.nodes


def _pool(new: NodeBuilder, maps: str) -> str:
    # Unlike ReduceMean, this runs in ONNX Runtime's blocked layout, with no copy of the maps.
    return new.add("Flatten", new.add("GlobalAveragePool", maps))


def _peak(new: NodeBuilder, maps: str) -> str:
    """The features already hold the final stage's means, so it gives only this one number."""
    # Clipped, so that the torch engine may read the maps on either side of a final ReLU.
    highest = new.add("Relu", new.add("Flatten", new.add("GlobalMaxPool", maps)))
    # Pooling again takes the mean over channels in a way that is the same in every opset.
    row = new.add("Reshape", highest, new.constant([0, 1, -1, 1], np.int64))
    return _pool(new, row)
