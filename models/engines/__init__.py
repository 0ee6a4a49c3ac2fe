"""Engines run a backbone on a device."""

from ..base.machine import available_cpus as available_cpus
from .base import Engine as Engine
from .base import run_engine as run_engine
from .base import warmed_sizes as warmed_sizes
from .factory import open_engine as open_engine
