"""Which versions of which models are loaded. `catalog.Models` is the way in."""
