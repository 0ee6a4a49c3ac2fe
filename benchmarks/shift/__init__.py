"""Confidence, decisions and the estimated accuracy when the images change."""
