"""True labels for earlier predictions, and the live figures from them."""
