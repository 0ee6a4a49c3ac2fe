"""Optional packages, imported with an error that says how to get them."""

import importlib
from types import ModuleType

from .errors import MissingExtraError


def require(module: str, *, extra: str, purpose: str) -> ModuleType:
    """Import `module`, which the install option `extra` brings and `purpose` needs."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"{purpose} needs {module} ({error}). "
            f'In the laplace-serve folder, run: pip install ".[{extra}]"'
        ) from error
