"""A Python client for a running server."""

from .client import Client
from .connection import ServerError, UnreachableError
from .replies import Candidate, Drift, Filters, Job, Receipt, StoredImage

__all__ = [
    "Candidate",
    "Client",
    "Drift",
    "Filters",
    "Job",
    "Receipt",
    "ServerError",
    "StoredImage",
    "UnreachableError",
]
