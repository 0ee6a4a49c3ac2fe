"""A Python client for a running server."""

from .client import Client
from .errors import ServerError, UnreachableError
from .replies import Job, Receipt

__all__ = ["Client", "Job", "Receipt", "ServerError", "UnreachableError"]
