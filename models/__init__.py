"""What a fitted model is, and how it scores images."""

import os
from typing import TYPE_CHECKING, Any

from .base.errors import LaplaceServeError

if TYPE_CHECKING:
    from .predictor import Predictor

__all__ = ["LaplaceServeError", "Predictor"]

# ONNX Runtime reports its use to its maker unless this is set before it starts.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


def __getattr__(name: str) -> Any:
    # Lazy, so that the command line starts quickly and the engines need few packages.
    if name == "Predictor":
        from .predictor import Predictor

        return Predictor
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
