"""`fit` and `score` on a Ray cluster. Only `connection` may be imported without Ray."""
