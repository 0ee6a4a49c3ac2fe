"""How a model takes its images, and a copy of it that takes the backbone's float32 NCHW."""

from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, inliner, version_converter

from ....models.base.backbone import FEATURES, INPUT, STAGES
from ....models.base.errors import ModelError
from .dataflow import OWN_PREFIX, Dataflow, NodeBuilder, attribute, opset_of, walk_graphs

_CHANNEL_COUNTS = (1, 3, 4)
_PIXEL_TYPES = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE, TensorProto.UINT8)
_OLDEST_OPSET = 7  # that ONNX Runtime runs
_OLDEST_IR_VERSION = 4  # before it, every initializer had to be an input
_MOVED = "source/"


@dataclass(frozen=True)
class InputLayout:
    """None stands for an axis that takes any size."""

    channels: int | None
    height: int | None
    width: int | None
    channels_last: bool
    dtype: np.dtype[Any]
    batch: int | None


def input_layout(model: onnx.ModelProto) -> InputLayout:
    value = _image_input(model)
    tensor = value.type.tensor_type
    if tensor.elem_type not in _PIXEL_TYPES:
        raise ModelError(
            f"The model's input {value.name!r} is of type "
            f"{TensorProto.DataType.Name(tensor.elem_type).lower()}. "
            "Export it with an input of float32, float16 or uint8 pixels."
        )
    sizes = [dim.dim_value if dim.dim_value > 0 else None for dim in tensor.shape.dim] or [None] * 4
    if len(sizes) != 4:
        sides = "×".join(str(size or "any") for size in sizes)
        raise ModelError(
            f"The model's input {value.name!r} has {len(sizes)} axes ({sides}). Export it to take "
            "a batch of images: (n, channels, height, width), or with channels last."
        )
    dtype = np.dtype(helper.tensor_dtype_to_np_dtype(tensor.elem_type))
    batch, first, middle, last = sizes
    channels_last = last in _CHANNEL_COUNTS
    if channels_last == (first in _CHANNEL_COUNTS):  # Only a Transpose before the stem can tell.
        stem = takewhile(lambda node: node.op_type != "Conv", model.graph.node)
        channels_last = any(attribute(node, "perm") == [0, 3, 1, 2] for node in stem)
    if channels_last:
        return InputLayout(last, first, middle, True, dtype, batch)
    return InputLayout(first, middle, last, False, dtype, batch)


def input_adapter(model: onnx.ModelProto, layout: InputLayout) -> list[onnx.NodeProto]:
    """Nodes from INPUT to the model's own input. For uint8 they map 0–1 to 0–255."""
    new, pixels = NodeBuilder("input"), INPUT
    if layout.channels_last:
        pixels = new.add("Transpose", pixels, perm=[0, 2, 3, 1])
    if layout.dtype == np.uint8:
        pixels = new.add("Mul", pixels, new.constant(255, np.float32))
        pixels = new.add("Add", pixels, new.constant(0.5, np.float32))  # Cast truncates
        if opset_of(model) < 11:
            pixels = new.add("Clip", pixels, min=0.0, max=255.0)
        else:
            pixels = new.add("Clip", pixels, *(new.constant(end, np.float32) for end in (0, 255)))
    own = _image_input(model)
    new.add("Cast", pixels, output=own.name, to=own.type.tensor_type.elem_type)
    return new.nodes


def pixels_input(batch: int | None, shape: tuple[int | None, ...]) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(INPUT, TensorProto.FLOAT, [batch or "n", *shape])


def source_graph(source: onnx.ModelProto) -> Dataflow:
    """A copy with one input, no local functions, and none of the backbone's tensor names."""
    model = onnx.ModelProto()
    model.CopyFrom(_upgraded(source))
    if model.functions:
        model = inliner.inline_local_functions(model, convert_version=True)
    model.ir_version = max(model.ir_version, _OLDEST_IR_VERSION)
    del model.graph.input[:]
    model.graph.input.append(_image_input(source))
    for graph in walk_graphs(model.graph):
        # Recorded shapes repeat the batch size of the export.
        del graph.value_info[:]
        sparse = (tensor.values for tensor in graph.sparse_initializer)
        values = (*graph.input, *graph.output, *graph.initializer, *sparse)
        for value in values:
            value.name = _unreserved(value.name)
        for node in graph.node:
            node.input[:] = map(_unreserved, list(node.input))
            node.output[:] = map(_unreserved, list(node.output))
        # They hold stack traces, whose paths would leak into a bundle and change its hash.
        for part in (*values, *graph.node):
            part.ClearField("doc_string")
            part.ClearField("metadata_props")
    return Dataflow(model)


def _image_input(model: onnx.ModelProto) -> onnx.ValueInfoProto:
    weights = {tensor.name for tensor in model.graph.initializer}
    inputs = [value for value in model.graph.input if value.name not in weights]
    if len(inputs) != 1:
        raise ModelError(
            f"The model has {len(inputs)} inputs ({', '.join(value.name for value in inputs)}), "
            "and only an image can be given to it. Export it with the image as its only input."
        )
    return inputs[0]


def _upgraded(model: onnx.ModelProto) -> onnx.ModelProto:
    if opset_of(model) >= _OLDEST_OPSET:
        return model
    try:
        return version_converter.convert_version(model, _OLDEST_OPSET)
    except (RuntimeError, version_converter.ConvertError) as error:
        raise ModelError(
            f"The model uses opset {opset_of(model)}, and converting it failed: {error}. "
            f"Export it again with opset {_OLDEST_OPSET} or later."
        ) from error


def _unreserved(name: str) -> str:
    # A name that already has the prefix gets it again, so that no two become one.
    is_taken = name in (INPUT, FEATURES, STAGES) or name.startswith((OWN_PREFIX, _MOVED))
    return _MOVED + name if is_taken else name
