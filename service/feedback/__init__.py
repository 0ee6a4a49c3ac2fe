"""True labels for earlier predictions, and the live figures from them. See docs/monitoring.md."""

from .routes import add_feedback_route

__all__ = ["add_feedback_route"]
