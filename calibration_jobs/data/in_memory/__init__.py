"""Data that a Python program holds: arrays, torch data sets and Hugging Face data sets."""
