"""An ONNX file read whole, and an index over its graph: what feeds what, and its parts."""

import os
from collections.abc import Iterable, Iterator, Sequence
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import external_data_helper, helper, numpy_helper
from onnx.checker import ValidationError

from ....models.base.errors import ModelError
from ....models.engines.onnx_runtime import open_session

OWN_PREFIX = "laplace_serve/"
MAX_BYTES = 2**31 - 1  # protobuf's limit on one message


def read_onnx(path: str | os.PathLike[str]) -> onnx.ModelProto:
    """Load a model together with the weights that it keeps in side files."""
    path = Path(path)
    try:
        _check_size(path, path.stat().st_size)
        _refuse_lfs_pointer(path)
        model = onnx.load_model_from_string(path.read_bytes())
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except DecodeError:
        model = onnx.ModelProto()
    if not model.graph.node or not model.opset_import:
        raise ModelError(
            f"{path} is not an ONNX model, or is cut short. Copy or export it again. "
            "A torch checkpoint goes to --weights, with its architecture as --model."
        )
    _load_external_data(model, path)
    return model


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


def _load_external_data(model: onnx.ModelProto, path: Path) -> None:
    tensors = list(_external_tensors(model))
    try:
        places = [path.parent / external_data_helper.ExternalDataInfo(t).location for t in tensors]
        for file in set(places):
            if not file.is_file():
                raise ModelError(
                    f"{path} keeps its weights in {file.name}, which is missing. "
                    f"Copy that file to {file}."
                )
            _refuse_lfs_pointer(file)
        _check_size(path, sum(file.stat().st_size for file in {path, *places}))
        for tensor, file in zip(tensors, places, strict=True):
            _load_tensor(tensor, file, path)
    except (OSError, ValueError, ValidationError) as error:
        raise ModelError(
            f"Cannot read the weights that {path} keeps in a side file: {error} "
            "Copy the model and its side file again, as plain files in one folder."
        ) from error


def _load_tensor(tensor: onnx.TensorProto, file: Path, path: Path) -> None:
    folder, real_folder = path.parent, path.resolve().parent
    # onnx refuses links, so that a model cannot read arbitrary files. A Hugging Face cache links
    # model and weights into one folder, so follow only a link to a file beside the real model.
    if file.is_symlink() and file.resolve().parent == real_folder:
        folder = real_folder
        for entry in tensor.external_data:
            if entry.key == "location":
                entry.value = file.resolve().name
    external_data_helper.load_external_data_for_tensor(tensor, str(folder))
    tensor.data_location = tensor.DEFAULT
    del tensor.external_data[:]


def _external_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    for graph in walk_graphs(model.graph):
        constants = (attribute.t for node in graph.node for attribute in node.attribute)
        yield from filter(external_data_helper.uses_external_data, (*graph.initializer, *constants))


def _check_size(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise ModelError(
            f"{path} takes {size / 2**30:.1f} GB with its weights, and a bundle holds a network "
            "of up to 2 GB. Export it in float16, or use a smaller network."
        )


def _refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(64).startswith(b"version https://git-lfs"):
            raise ModelError(f"{path} is a Git LFS pointer, not the file itself. Run: git lfs pull")
