"""`fit`: from a deployed network and images to a bundle. `job.py` lists the steps."""
