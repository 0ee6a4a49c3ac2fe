"""Offline work: train a network, fit or update a bundle, and score data with it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ..models.base.errors import require

if TYPE_CHECKING:
    from .evaluation.job import evaluate
    from .evaluation.measures import Evaluation
    from .fitting.job import fit
    from .scoring import ScoreSummary, score
    from .training.cooling import Cooling
    from .training.job import train
    from .updating.job import Recalibration, Update, recalibrate, update

__all__ = [
    "Cooling",
    "Evaluation",
    "Recalibration",
    "ScoreSummary",
    "Update",
    "evaluate",
    "fit",
    "recalibrate",
    "score",
    "train",
    "update",
]

_HOMES = {
    "Cooling": ".training.cooling",
    "Evaluation": ".evaluation.measures",
    "Recalibration": ".updating.job",
    "ScoreSummary": ".scoring",
    "Update": ".updating.job",
    "update": ".updating.job",
    "evaluate": ".evaluation.job",
    "fit": ".fitting.job",
    "recalibrate": ".updating.job",
    "score": ".scoring",
    "train": ".training.job",
}

# A type checker that saw `__getattr__` would pass any misspelt name.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        # Lazy, so that each job imports only the packages that it needs.
        if name in _HOMES:
            if _HOMES[name].startswith(".training"):
                require("torch", extra="torch", purpose="Training")
            return getattr(import_module(_HOMES[name], __name__), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
