"""What a fitted model is, and how it scores images."""

import os

import lazy_loader

# ONNX Runtime reports its use to its maker unless this is set before it starts.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# __init__.pyi lists the names. Lazy, so that the command line and the client start quickly.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
