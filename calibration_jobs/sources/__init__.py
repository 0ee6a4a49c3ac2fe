"""Reading a deployed network, from wherever it is kept, into one form."""

from .load import load_network
from .network import Network

__all__ = ["Network", "load_network"]
