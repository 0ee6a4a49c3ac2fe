"""Engines run a backbone on a device."""

from .base import Engine
from .devices import available_cpus
from .factory import open_engine
from .padded import warmed_sizes

__all__ = ["Engine", "available_cpus", "open_engine", "warmed_sizes"]
