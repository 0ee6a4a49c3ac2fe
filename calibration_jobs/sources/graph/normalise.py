"""Remove the differences between exporters that do not change what a model computes."""

import onnx
from onnx import inliner, version_converter

from ....models.base.backbone import FEATURES, INPUT, STAGES
from ....models.base.errors import ModelError
from .dataflow import OWN_PREFIX, opset_of, walk_graphs
from .inputs import image_input

_OLDEST_OPSET = 7  # that ONNX Runtime runs
_OLDEST_IR_VERSION = 4  # before it, every initializer had to be an input
_MOVED = "source/"


def normalised_copy(source: onnx.ModelProto) -> onnx.ModelProto:
    """A copy with one input, no local functions, and none of the backbone's tensor names."""
    model = onnx.ModelProto()
    model.CopyFrom(_upgraded(source))
    if model.functions:
        model = inliner.inline_local_functions(model, convert_version=True)
    model.ir_version = max(model.ir_version, _OLDEST_IR_VERSION)
    del model.graph.input[:]
    model.graph.input.append(image_input(source))
    for graph in walk_graphs(model.graph):
        # Recorded shapes repeat the batch size of the export.
        del graph.value_info[:]
        sparse = (tensor.values for tensor in graph.sparse_initializer)
        for value in (*graph.input, *graph.output, *graph.initializer, *sparse):
            value.name = _unreserved(value.name)
            _clear_metadata(value)
        for node in graph.node:
            node.input[:] = map(_unreserved, list(node.input))
            node.output[:] = map(_unreserved, list(node.output))
            _clear_metadata(node)
    return model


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


def _clear_metadata(part: onnx.NodeProto | onnx.ValueInfoProto | onnx.TensorProto) -> None:
    # They hold stack traces, whose paths would leak into a bundle and change its hash.
    part.ClearField("doc_string")
    part.ClearField("metadata_props")
