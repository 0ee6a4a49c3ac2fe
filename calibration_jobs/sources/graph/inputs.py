"""How a model takes its images, and the nodes that feed it from float32 NCHW."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

from ....models.base.backbone import INPUT
from ....models.base.errors import ModelError
from .dataflow import NodeBuilder, attribute, opset_of

_CHANNEL_COUNTS = (1, 3, 4)
_PIXEL_TYPES = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE, TensorProto.UINT8)


@dataclass(frozen=True)
class InputLayout:
    """None stands for an axis that takes any size."""

    channels: int | None
    height: int | None
    width: int | None
    channels_last: bool
    dtype: np.dtype[Any]
    batch: int | None = None


def image_input(model: onnx.ModelProto) -> onnx.ValueInfoProto:
    weights = {tensor.name for tensor in model.graph.initializer}
    inputs = [value for value in model.graph.input if value.name not in weights]
    if len(inputs) != 1:
        raise ModelError(
            f"The model has {len(inputs)} inputs ({', '.join(value.name for value in inputs)}), "
            "and only an image can be given to it. Export it with the image as its only input."
        )
    return inputs[0]


def input_layout(model: onnx.ModelProto) -> InputLayout:
    value = image_input(model)
    tensor = value.type.tensor_type
    if tensor.elem_type not in _PIXEL_TYPES:
        raise ModelError(
            f"The model's input {value.name!r} is of type "
            f"{TensorProto.DataType.Name(tensor.elem_type).lower()}. "
            "Export it with an input of float32, float16 or uint8 pixels."
        )
    sizes = [dim.dim_value if dim.dim_value > 0 else None for dim in tensor.shape.dim] or [None] * 4
    if len(sizes) != 4:
        raise ModelError(
            f"The model's input {value.name!r} has {len(sizes)} axes ({_describe(sizes)}). Export "
            "it to take a batch of images: (n, channels, height, width), or with channels last."
        )
    dtype = np.dtype(helper.tensor_dtype_to_np_dtype(tensor.elem_type))
    batch, first, middle, last = sizes
    if (first in _CHANNEL_COUNTS) != (last in _CHANNEL_COUNTS):
        channels_last = last in _CHANNEL_COUNTS
    else:
        channels_last = _moves_channels_first(model)
    if channels_last:
        return InputLayout(last, first, middle, True, dtype, batch)
    return InputLayout(first, middle, last, False, dtype, batch)


def _moves_channels_first(model: onnx.ModelProto) -> bool:
    """Whether the image is transposed from NHWC before its first convolution."""
    for node in model.graph.node:
        if node.op_type == "Conv":
            break
        if node.op_type == "Transpose" and attribute(node, "perm") == [0, 3, 1, 2]:
            return True
    return False


def check_fits(layout: InputLayout, shape: tuple[int, int, int]) -> None:
    declared = [layout.channels, layout.height, layout.width]
    if any(size not in (None, given) for size, given in zip(declared, shape, strict=True)):
        raise ModelError(
            f"The model takes images of {_describe(declared)} (channels × height × width), but "
            f"the preprocessing makes {_describe(list(shape))}. Change --size or --preprocess."
        )


def _describe(sizes: list[int | None]) -> str:
    return "×".join("any" if size is None else str(size) for size in sizes)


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
    own = image_input(model)
    new.add("Cast", pixels, output=own.name, to=own.type.tensor_type.elem_type)
    return new.nodes


def pixels_input(batch: int | None, shape: tuple[int | None, ...]) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(INPUT, TensorProto.FLOAT, [batch or "n", *shape])
