"""A Python client for a running server."""

from .client import Client
from .connection import ServerError, UnreachableError
from .replies import Candidate, Drift, Job, Receipt, StoredImage

__all__ = [
    "Candidate",
    "Client",
    "Drift",
    "Job",
    "Receipt",
    "ServerError",
    "StoredImage",
    "UnreachableError",
]
