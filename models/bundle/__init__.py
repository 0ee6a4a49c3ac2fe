"""The stored form of a fitted model, and folders that hold several."""
