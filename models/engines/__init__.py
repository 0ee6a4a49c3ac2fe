"""Engines run a backbone on a device. `open_engine` is the way in."""

from ..base.machine import available_cpus
from .base import Engine, run_engine, warmed_sizes
from .factory import open_engine

__all__ = ["Engine", "available_cpus", "open_engine", "run_engine", "warmed_sizes"]
