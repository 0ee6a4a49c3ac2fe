"""Offline work: train a network, fit or update a bundle, and score data with it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ..models.base.extras import require

if TYPE_CHECKING:
    from .evaluation.job import evaluate
    from .evaluation.metrics_type import Evaluation
    from .fit.job import fit
    from .scoring.job import ScoreSummary, score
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
    "Evaluation": ".evaluation.metrics_type",
    "Recalibration": ".updating.job",
    "ScoreSummary": ".scoring.job",
    "Update": ".updating.job",
    "update": ".updating.job",
    "evaluate": ".evaluation.job",
    "fit": ".fit.job",
    "recalibrate": ".updating.job",
    "score": ".scoring.job",
    "train": ".training.job",
}

# A type checker that saw `__getattr__` would pass any misspelt name.
if not TYPE_CHECKING:
    # `fit` is the public function. Python binds a subpackage's name at its first import, so that
    # import happens here, and the name is freed again.
    import_module(".fit", __name__)
    del globals()["fit"]

    def __getattr__(name: str) -> Any:
        # Lazy, so that each job imports only the packages that it needs.
        if name in _HOMES:
            if _HOMES[name].startswith(".training"):
                require("torch", extra="torch", purpose="Training")
            return getattr(import_module(_HOMES[name], __name__), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
