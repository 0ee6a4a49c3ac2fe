"""Everything after the network. NumPy in, NumPy out: no file and no engine."""
