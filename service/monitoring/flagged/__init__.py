"""An optional store of the live images that were flagged, doubted or drawn at random."""
