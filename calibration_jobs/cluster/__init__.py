"""Run functions over a data set on a Ray cluster. It knows nothing of the jobs that call it.

Only `connection`, `errors` and `shards` can be imported without Ray.
"""
