"""`fit`: from a deployed network and images to a bundle. `job.py` is the way in."""
