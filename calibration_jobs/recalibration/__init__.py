"""`recalibrate`: from a bundle and labelled images to a new version with the same network."""
