"""Run functions over a data set on a Ray cluster. `connection` can be imported without Ray."""
