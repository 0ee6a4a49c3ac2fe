"""Read an ONNX classifier and cut it at its last linear layer."""

from .inputs import InputLayout, input_layout
from .reading import declared_classes, read_onnx
from .split import SplitModel, classifier_outputs, split_model

__all__ = [
    "InputLayout",
    "SplitModel",
    "classifier_outputs",
    "declared_classes",
    "input_layout",
    "read_onnx",
    "split_model",
]
