"""What a fitted model is, and how it scores images."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from .base.errors import LaplaceServeError

__all__ = ["Failure", "LaplaceServeError", "Prediction", "Predictor"]

_HOMES = {"Failure": ".results", "Prediction": ".results", "Predictor": ".predictor"}

# ONNX Runtime reports its use to its maker unless this is set before it starts.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

if TYPE_CHECKING:
    from .predictor import Predictor
    from .results import Failure, Prediction
else:  # A type checker that saw this function would pass any misspelt name.

    def __getattr__(name: str) -> Any:
        # Lazy, so that the command line starts quickly and the engines need few packages.
        if name in _HOMES:
            return getattr(import_module(_HOMES[name], __name__), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
