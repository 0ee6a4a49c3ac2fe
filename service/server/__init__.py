"""The process and its wiring: settings, the application, sockets and shutdown."""
