"""How a candidate compares with the serving version, on the same live images."""
