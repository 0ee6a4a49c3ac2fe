"""Long batch scoring that outlives the process. `manager.Jobs` is the way in."""
