"""`update` and `recalibrate`: a new version with the same network, from labelled images."""
