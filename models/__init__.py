"""What a fitted model is, and how it scores images."""

from typing import TYPE_CHECKING, Any

from .errors import LaplaceServeError

if TYPE_CHECKING:
    from .predictor import Predictor

__all__ = ["LaplaceServeError", "Predictor"]


def __getattr__(name: str) -> Any:
    # Lazy, so that the command line starts quickly and the engines need few packages.
    if name == "Predictor":
        from .predictor import Predictor

        return Predictor
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
