"""Whether live traffic is flagged more often than chance allows."""

from .routes import add_drift_routes

__all__ = ["add_drift_routes"]
