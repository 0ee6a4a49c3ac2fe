"""Offline work: fit a bundle, and score data with it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .evaluation.job import evaluate
    from .fitting import fit
    from .scoring import score

__all__ = ["evaluate", "fit", "score"]

_HOMES = {"evaluate": ".evaluation.job", "fit": ".fitting", "score": ".scoring"}


def __getattr__(name: str) -> Any:
    # Lazy, so that each job imports only the packages that it needs.
    if name in _HOMES:
        return getattr(import_module(_HOMES[name], __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
