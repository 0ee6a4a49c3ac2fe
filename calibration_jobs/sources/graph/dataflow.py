"""An index over an ONNX graph: what feeds what, and how to cut a part out of it."""

from collections.abc import Iterable, Iterator, Sequence
from graphlib import CycleError, TopologicalSorter
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ....models.base.errors import ModelError
from ....models.engines.onnx_runtime import open_session

OWN_PREFIX = "laplace_serve/"


class Dataflow:
    def __init__(self, model: onnx.ModelProto) -> None:
        self.model = model
        self.outputs = [value.name for value in model.graph.output]
        self.initializers = {tensor.name: tensor for tensor in model.graph.initializer}
        self.nodes = _nodes_leading_to(self.outputs, model.graph.node)
        self.producer = {name: node for node in self.nodes for name in node.output if name}
        # Tensors that change with the pixels, and those that change at least with their shape.
        self.varying = {value.name for value in model.graph.input}
        self._not_constant = set(self.varying)
        # A constant that is repeated for each image, as a temperature may be, counts as given once.
        self._once = NodeBuilder("once")
        for node in self.nodes:
            if self.varying_inputs(node) and node.op_type not in ("Shape", "Size"):
                self.varying.update(filter(None, node.output))
            if self._not_constant.intersection(inputs_of(node)) and not self._add_once(node):
                self._not_constant.update(node.output)

    def _add_once(self, node: onnx.NodeProto) -> str | None:
        if node.op_type in ("Expand", "Tile") and self.is_constant(node.input[0]):
            return self._once.add("Identity", node.input[0], output=node.output[0])
        if node.op_type == "ConstantOfShape" and (value := attribute(node, "value")):
            return self._once.add("Constant", output=node.output[0], value=value)
        return None

    def varying_inputs(self, node: onnx.NodeProto) -> list[str]:
        return [name for name in inputs_of(node) if name in self.varying]

    def varying_nodes(self, output: str) -> list[onnx.NodeProto]:
        """The nodes that carry the pixels to `output`, in the order they run."""
        needed, nodes = {output}, []
        for node in reversed(self.nodes):
            if needed.intersection(node.output):
                needed.update(self.varying_inputs(node))
                nodes.append(node)
        return nodes[::-1]

    def is_constant(self, name: str) -> bool:
        return name not in self._not_constant

    def constant(self, name: str) -> np.ndarray:
        if name in self.initializers:
            return numpy_helper.to_array(self.initializers[name])
        node = self.producer.get(name)
        if node and node.op_type == "Constant" and node.attribute[0].name == "value":
            return numpy_helper.to_array(node.attribute[0].t)
        graph = self.extract([], [onnx.ValueInfoProto(name=name)], self._once.nodes)
        return np.asarray(open_session(graph, device="cpu", threads=1).run(None, {})[0])

    def extract(
        self,
        inputs: Sequence[onnx.ValueInfoProto],
        outputs: Sequence[onnx.ValueInfoProto],
        nodes: Iterable[onnx.NodeProto] = (),
    ) -> bytes:
        """A model of just what `outputs` need. A new node replaces one with the same output.

        onnx's own extractor needs inferred types, which many exported graphs do not yield.
        """
        kept = _nodes_leading_to([value.name for value in outputs], [*self.nodes, *nodes])
        used = {name for node in kept for name in inputs_of(node)}
        model = onnx.ModelProto(
            ir_version=self.model.ir_version, opset_import=self.model.opset_import
        )
        graph = model.graph
        graph.name = "backbone"
        graph.node.extend(kept)
        graph.input.extend(inputs)
        graph.output.extend(outputs)
        weights = self.initializers.values()
        graph.initializer.extend(tensor for tensor in weights if tensor.name in used)
        graph.sparse_initializer.extend(self.model.graph.sparse_initializer)
        return model.SerializeToString(deterministic=True)


class NodeBuilder:
    """New nodes for a graph, with names that cannot clash with its own."""

    def __init__(self, prefix: str) -> None:
        self._prefix = OWN_PREFIX + prefix
        self.nodes: list[onnx.NodeProto] = []

    def add(self, op_type: str, *inputs: str, output: str = "", **attributes: Any) -> str:
        output = output or f"{self._prefix}/{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, inputs, [output], **attributes))
        return output

    def constant(self, value: Any, dtype: type[np.generic]) -> str:
        return self.add("Constant", value=numpy_helper.from_array(np.array(value, dtype)))


def attribute(node: onnx.NodeProto, name: str, default: Any = None) -> Any:
    found = (helper.get_attribute_value(entry) for entry in node.attribute if entry.name == name)
    return next(found, default)


def opset_of(model: onnx.ModelProto) -> int:
    standard = (entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx"))
    return max(standard, default=0)


def inputs_of(node: onnx.NodeProto) -> list[str]:
    """Also the names that the branches of an If or the body of a Loop read."""
    names = [name for name in node.input if name]
    for graph in _subgraphs(node):
        names += (name for inner in graph.node for name in inputs_of(inner))
    return names


def walk_graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for subgraph in _subgraphs(node):
            yield from walk_graphs(subgraph)


def _nodes_leading_to(
    outputs: Sequence[str], nodes: Iterable[onnx.NodeProto]
) -> list[onnx.NodeProto]:
    """Sorted afresh, since float16 converters and graph editors leave nodes out of order."""
    nodes = list(nodes)
    position = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    parents: dict[int, list[int]] = {}
    pending = [position[name] for name in outputs if name in position]
    while pending:
        if (index := pending.pop()) not in parents:
            parents[index] = [position[n] for n in inputs_of(nodes[index]) if n in position]
            pending += parents[index]
    try:
        return [nodes[index] for index in TopologicalSorter(parents).static_order()]
    except CycleError as error:
        raise ModelError("The model's graph has a cycle. Export it again.") from error


def _subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]
