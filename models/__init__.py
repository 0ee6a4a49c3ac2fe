"""What a fitted model is, and how it scores images."""

import os
from importlib import import_module

# ONNX Runtime reports its use to its maker unless this is set before it starts.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# Lazy, so that the command line and the client start quickly. Not by lazy-loader, since
# benchmarks/gpu runs the engines on machines that lack it. __init__.pyi lists the names too.
_MODULES = {
    "Failure": ".results",
    "LaplaceServeError": ".base.errors",
    "Prediction": ".results",
    "Predictor": ".predictor",
}
__all__ = list(_MODULES)  # pyright: ignore[reportUnsupportedDunderAll]


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULES[name], __name__), name)


def __dir__() -> list[str]:
    return __all__
