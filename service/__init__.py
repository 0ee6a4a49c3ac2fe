"""The HTTP service. `server.run` starts it."""
