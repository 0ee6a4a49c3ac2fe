"""The process and its wiring: settings, the application, sockets and shutdown."""

from ..tracing import drop_missing_plugins

drop_missing_plugins()  # Before any module here imports FastAPI.
