"""`serve` on a simulated GPU, against processes that only decode."""
