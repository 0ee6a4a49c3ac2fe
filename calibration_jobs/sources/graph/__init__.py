"""Read an ONNX classifier and cut it at its last linear layer."""
