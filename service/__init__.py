"""The HTTP service. docs/architecture.md follows a request through its folders."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .server.app import create_app

__all__ = ["create_app"]


def __getattr__(name: str) -> Any:
    """On first use, so that `--help` need not import FastAPI."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(".server.app", __name__), name)
