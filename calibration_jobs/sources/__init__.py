"""Load a deployed network, whatever its source, as a backbone and a last layer."""

from .load import load_network as load_network
from .network import Network as Network
