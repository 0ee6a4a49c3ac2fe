"""Engines run a backbone on a device. `open_engine` is the way in."""

from .base import Engine, run_engine, warmed_sizes
from .factory import open_engine

__all__ = ["Engine", "open_engine", "run_engine", "warmed_sizes"]
