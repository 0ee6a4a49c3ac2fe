"""`score`: from a bundle and images to a result file."""
