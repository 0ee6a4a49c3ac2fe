"""Load a deployed network, whatever its source, as a backbone and a last layer."""
