"""The experiments of the Laplace paper and the Cooling paper, run through our own code."""
