"""A Python client for a running server."""

from .client import Client
from .connection import ServerError, UnreachableError
from .replies import Filters, Job, Receipt, StoredImage

__all__ = ["Client", "Filters", "Job", "Receipt", "ServerError", "StoredImage", "UnreachableError"]
