"""An optional store of the live images that were flagged. docs/monitoring.md describes it."""

from .records import TrueLabel
from .routes import add_flagged_routes
from .service import Flagged

__all__ = ["Flagged", "TrueLabel", "add_flagged_routes"]
