"""Test and time both engines, `serve` and `score` on a GPU."""
